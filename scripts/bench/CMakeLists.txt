# The limits of this machine, built for its widest vectors and otherwise as the CPU's kernels are.
set(base_sources allocate.c cgroups.c cores.c fault.c setting.c sizes.c status.c team.c topology.c)
list(TRANSFORM base_sources PREPEND ${PROJECT_SOURCE_DIR}/runtime/base/)
foreach(program limits products)
  add_executable(bench_${program} ${program}.c ${base_sources})
  target_compile_options(bench_${program} PRIVATE
    -O3 -march=native -mtune=generic -fopenmp-simd -fno-math-errno -fno-trapping-math
    -Wno-unused-function)
  target_include_directories(bench_${program} SYSTEM PRIVATE ${RANDOM123_INCLUDE_DIR})
  target_link_libraries(bench_${program} PRIVATE Threads::Threads ${SLEEF_LIBRARY} m)
endforeach()
