# Sets `cuda_missing` to what the CUDA back end lacks here. If that is nothing, it also sets what
# the back end and its emulator both compile: cuda_host_sources, cuda_kernel_sources and
# cuda_include_folders.
find_package(CUDAToolkit 12 QUIET)
if(NOT CUDAToolkit_FOUND)
  set(cuda_missing "the CUDA toolkit, 12 or newer")
  return()
endif()

find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
if(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
  set(cuda_missing "NCCL")
  return()
endif()

set(cuda_include_folders ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
file(GLOB cuda_kernel_sources CONFIGURE_DEPENDS cuda/kernels/*.cu)
file(GLOB cuda_host_sources CONFIGURE_DEPENDS cuda/*.c)
foreach(file base/allocate.c base/fault.c base/extents.c base/sizes.c backend/dtype.c backend/kernel.c
  backend/view.c)
  list(APPEND cuda_host_sources ${PROJECT_SOURCE_DIR}/runtime/${file})
endforeach()
