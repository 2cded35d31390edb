# Host programs for host_spec.lua. The example is here so that the lint and the sanitizers see it.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/embed)
include_directories(SYSTEM ${DLPACK_INCLUDE_DIR})
link_libraries(libzlua)

add_executable(embed_host host.c)
target_link_libraries(embed_host MPI::MPI_C Threads::Threads PkgConfig::LUAJIT)
add_executable(embed_example ${PROJECT_SOURCE_DIR}/scripts/examples/embed/embed.c)
