# The CUDA emulator: emulator/zlua_cuda.so, which is cuda/ built by the host compiler and linked to
# stand-ins for NVIDIA's libraries, and emulator/self_test. See emulator.lua.
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64 OR NOT CMAKE_C_COMPILER_ID STREQUAL GNU)
  message(STATUS "The CUDA emulator is skipped: it needs GCC on x86-64")
  add_custom_target(no_cuda_emulator)
  return()
endif()

enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -g1")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulator)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulator)

# Only the C files keep a sanitized build's options: the address sanitizer cannot follow fibers.
get_directory_property(options COMPILE_OPTIONS)
list(REMOVE_ITEM options -Wstrict-prototypes)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "${options}")
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fno-sanitize=all>)
add_compile_definitions(ZL_CUDA_EMULATED)
include_directories(SYSTEM ${cuda_include_folders})
include_directories(${PROJECT_SOURCE_DIR}/cuda)

# blocks.cpp says what the thread sanitizer is for. Like nvcc, GCC must allow vector loads to alias.
set(kernel_options
  -xc++ -include ${CMAKE_CURRENT_SOURCE_DIR}/prelude.h -O1 -fno-strict-aliasing
  -fsanitize=thread,alignment,bounds -fno-sanitize-recover=all
  --param=tsan-instrument-func-entry-exit=0 -Wno-unknown-pragmas -Wno-missing-field-initializers)
set_source_files_properties(${cuda_kernel_sources} self_test.cu PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "${kernel_options}")
set_source_files_properties(${cuda_host_sources} PROPERTIES
  COMPILE_DEFINITIONS
  "zl_open_backend=zl_open_unwatched_backend;dlopen=zl_emulated_dlopen;dlsym=zl_emulated_dlsym")

add_library(cuda_stand_ins OBJECT
  blocks.cpp cublas.cpp device.cpp driver.cpp memory.cpp nccl.cpp ptx.cpp streams.cpp)
target_link_libraries(cuda_stand_ins PUBLIC Threads::Threads ubsan rt)

add_library(zlua_cuda_emulated MODULE module.cpp ${cuda_host_sources} ${cuda_kernel_sources})
set_target_properties(zlua_cuda_emulated PROPERTIES PREFIX "" OUTPUT_NAME zlua_cuda)
target_link_libraries(zlua_cuda_emulated PRIVATE cuda_stand_ins)
target_link_options(zlua_cuda_emulated PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--no-undefined
  LINKER:-z,nodelete)

add_executable(cuda_self_test self_test.cu)
set_target_properties(cuda_self_test PROPERTIES OUTPUT_NAME self_test)
target_link_libraries(cuda_self_test PRIVATE cuda_stand_ins)
