# The module zlua_cuda.so. The top file has found the toolkit and NCCL.

# A target of its own, so that clang-tidy knows these files even where nvcc is not run.
add_library(zlua_cuda_host OBJECT EXCLUDE_FROM_ALL ${cuda_host_sources})
target_include_directories(zlua_cuda_host SYSTEM PRIVATE ${cuda_include_folders})

if(NOT ZLUA_CUDA)
  message(STATUS "The CUDA back end is skipped: ZLUA_CUDA is off, as it is without a driver")
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
# Code for both, and PTX from which newer cards compile their own.
set(CMAKE_CUDA_ARCHITECTURES 80-real 90 CACHE STRING "The cards to compile for")
enable_language(CUDA)

# nvcc finds its own libraries, but the system's loader may not.
get_filename_component(nccl_folder ${NCCL_LIBRARY} DIRECTORY)

add_library(zlua_cuda MODULE $<TARGET_OBJECTS:zlua_cuda_host> ${cuda_kernel_sources})
set_target_properties(zlua_cuda PROPERTIES
  PREFIX ""
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  BUILD_RPATH "${CUDAToolkit_LIBRARY_DIR};${nccl_folder}"
  CUDA_STANDARD 17
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_include_directories(zlua_cuda PRIVATE .)
# No implicit fused multiply-add, as on the CPU, so that the optimizers give the same bits on both.
target_compile_options(zlua_cuda PRIVATE
  --fmad=false -lineinfo -Xptxas=--warn-on-spills -Xcompiler=-Wall,-Wextra,-ffp-contract=off)
if(ZLUA_WERROR)
  target_compile_options(zlua_cuda PRIVATE --Werror=all-warnings -Xptxas=--warning-as-error)
endif()
target_link_libraries(zlua_cuda PRIVATE
  CUDA::cublasLt ${NCCL_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS} m)
# CUDA keeps threads and exit handlers, so its code must stay mapped.
target_link_options(zlua_cuda PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--no-undefined
  LINKER:-z,nodelete)
