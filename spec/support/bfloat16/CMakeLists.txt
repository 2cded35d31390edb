# It is preloaded into programs that may have no sanitizer, so it has none.
set_directory_properties(PROPERTIES COMPILE_OPTIONS "" LINK_OPTIONS "")
add_library(amx_model MODULE amx_traps.c)
target_compile_options(amx_model PRIVATE -O3 -Wall -Wextra -Werror -mavx2 -mfma)
set_target_properties(amx_model PROPERTIES
  PREFIX "" C_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_dependencies(spec_support amx_model)
