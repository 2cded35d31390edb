cmake_minimum_required(VERSION 3.18)
file(STRINGS runtime/include/zlua.h version REGEX "define ZL_VERSION")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(zlua VERSION ${version} LANGUAGES C
  DESCRIPTION "Trains models whose state does not fit in memory")

option(ZLUA_SANITIZE "Stop at the first address or undefined-behaviour error" OFF)
option(ZLUA_SANITIZE_THREADS "Stop at the first data race" OFF)
option(ZLUA_MODEL_BFLOAT16 "For tests: run the bf16 kernels on a slow model of their instructions" OFF)
option(ZLUA_WERROR "Treat compiler warnings as errors" OFF)
# nvcc is slow, so by default only a machine that can run its output waits for it.
if(EXISTS /proc/driver/nvidia OR EXISTS /usr/lib/wsl/lib/libcuda.so.1)
  set(has_nvidia_driver ON)
endif()
option(ZLUA_CUDA "Build the CUDA back end, if the toolkit and NCCL are found" ${has_nvidia_driver})

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
# Assertions guard our own invariants and cost nothing measurable, so they stay on.
set(CMAKE_C_FLAGS_RELEASE "-O2 -g")

add_compile_definitions(_GNU_SOURCE)
set(host_options -Wall -Wextra -Wshadow -ffp-contract=off)
include_directories(runtime runtime/include)
if(ZLUA_WERROR)
  list(APPEND host_options -Werror)
endif()
if(ZLUA_SANITIZE)
  list(APPEND host_options
    -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
    -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()
if(ZLUA_SANITIZE_THREADS)
  list(APPEND host_options -fsanitize=thread -O1)
  add_link_options(-fsanitize=thread)
endif()
add_compile_options(
  "$<$<COMPILE_LANGUAGE:C,CXX>:${host_options}>" $<$<COMPILE_LANGUAGE:C>:-Wstrict-prototypes>)

find_package(MPI REQUIRED COMPONENTS C)
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LUAJIT REQUIRED IMPORTED_TARGET luajit)
pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(UNICODE REQUIRED IMPORTED_TARGET libpcre2-8 libutf8proc)
pkg_check_modules(CURL REQUIRED libcurl) # only its headers: it is loaded on first use
pkg_check_modules(ZLIB REQUIRED IMPORTED_TARGET zlib)
pkg_check_modules(ZSTD REQUIRED libzstd) # only headers, for this and libcsv too
find_path(CSV_INCLUDE_DIR csv.h REQUIRED)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)

include(cmake/embed_lua.cmake)
file(GLOB_RECURSE lua_modules CONFIGURE_DEPENDS lua/zlua/*.lua)
embed_lua(embedded_modules.c ${PROJECT_SOURCE_DIR}/lua ${lua_modules})

file(GLOB library_sources CONFIGURE_DEPENDS runtime/*/*.c)
list(FILTER library_sources EXCLUDE REGEX "/runtime/(cli|parquet)/[^/]*$")
list(FILTER library_sources EXCLUDE REGEX "/runtime/base/shipped.c$")
add_library(zlua_runtime OBJECT ${library_sources} embedded_modules.c)
# The file names in assertions do not give away where the checkout was.
set(relative_names -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
target_compile_options(zlua_runtime PRIVATE ${relative_names})
target_include_directories(zlua_runtime SYSTEM PRIVATE
  ${LUAJIT_INCLUDE_DIRS} ${CURL_INCLUDE_DIRS} ${ZSTD_INCLUDE_DIRS} ${CSV_INCLUDE_DIR}
  ${DLPACK_INCLUDE_DIR})
target_link_libraries(zlua_runtime PUBLIC
  MPI::MPI_C Threads::Threads PkgConfig::JANSSON PkgConfig::XXHASH PkgConfig::UNICODE
  PkgConfig::ZLIB m)
add_subdirectory(runtime/cpu)
add_subdirectory(scripts/bench EXCLUDE_FROM_ALL)
include(cmake/libraries.cmake)
add_subdirectory(runtime/parquet)

file(GLOB cli_sources CONFIGURE_DEPENDS runtime/cli/*.c)
file(GLOB lua_types CONFIGURE_DEPENDS lua/types/*.lua)
embed_lua(help_sources.c ${PROJECT_SOURCE_DIR}/lua ${lua_modules} ${lua_types})
pkg_check_modules(EDIT REQUIRED libedit) # only its headers, like libcurl
add_executable(zlua ${cli_sources} help_sources.c)
target_include_directories(zlua SYSTEM PRIVATE ${EDIT_INCLUDE_DIRS})
target_compile_options(zlua PRIVATE ${relative_names})
target_link_libraries(zlua PRIVATE
  libzlua MPI::MPI_C Threads::Threads PkgConfig::LUAJIT PkgConfig::XXHASH ${CMAKE_DL_LIBS})

include(cmake/find_cuda.cmake)
add_custom_target(spec_support) # what only the specs need
if(EXISTS ${PROJECT_SOURCE_DIR}/spec/embed/CMakeLists.txt)
  add_subdirectory(spec/embed EXCLUDE_FROM_ALL)
endif()
if(TARGET zl_cpu_kernels_amx AND EXISTS ${PROJECT_SOURCE_DIR}/spec/support/bfloat16/CMakeLists.txt)
  add_subdirectory(spec/support/bfloat16 EXCLUDE_FROM_ALL)
endif()
if(cuda_missing)
  message(STATUS "The CUDA back end and its emulator are skipped: they need ${cuda_missing}")
else()
  add_subdirectory(cuda)
  if(EXISTS ${PROJECT_SOURCE_DIR}/spec/support/cuda/CMakeLists.txt)
    add_subdirectory(spec/support/cuda EXCLUDE_FROM_ALL)
    get_directory_property(emulator DIRECTORY spec/support/cuda BUILDSYSTEM_TARGETS)
    add_dependencies(spec_support ${emulator})
  endif()
endif()

include(cmake/install.cmake)
