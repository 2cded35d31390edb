find_library(SLEEF_LIBRARY sleef REQUIRED)
find_path(RANDOM123_INCLUDE_DIR Random123/philox.h REQUIRED)

if(ZLUA_SANITIZE OR ZLUA_SANITIZE_THREADS)
  set(level -O1) # the unrolled loops take a minute to instrument at -O3
else()
  set(level -O3)
endif()

# Compiles `source` for one instruction set, with the flags that follow, as the table `table`.
function(add_kernels table source)
  add_library(${table} OBJECT kernels/${source})
  target_compile_definitions(${table} PRIVATE ZL_KERNEL_TABLE=${table})
  # Neither -fno flag changes a value: they let loops with sqrtf or a choice be vectorized.
  target_compile_options(${table} PRIVATE 
    ${level} -fopenmp-simd -fno-math-errno -fno-trapping-math ${ARGN})
  target_include_directories(${table} SYSTEM PRIVATE ${RANDOM123_INCLUDE_DIR})
  target_sources(zlua_runtime INTERFACE $<TARGET_OBJECTS:${table}>)
endfunction()

add_kernels(zl_cpu_kernels_portable table.c)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mprefer-vector-width=512)
  add_kernels(zl_cpu_kernels_avx2 table.c -mavx2 -mfma)
  add_kernels(zl_cpu_kernels_avx512 table.c ${avx512})
  set(pairs ${avx512} -mavx512bf16)
  set(tiles -mamx-tile -mamx-bf16)
  if(ZLUA_MODEL_BFLOAT16)
    set(pairs -mavx2 -mfma -mf16c -Wno-psabi -g1
      -include ${PROJECT_SOURCE_DIR}/spec/support/bfloat16/intrinsics.h)
    set(tiles -DMODEL_AMX)
    set_source_files_properties(kernels.c TARGET_DIRECTORY zlua_runtime
      PROPERTIES COMPILE_DEFINITIONS ZL_MODEL_BFLOAT16)
  endif()
  add_kernels(zl_cpu_kernels_avx512_bf16 pair_table.c ${pairs})
  add_kernels(zl_cpu_kernels_amx pair_table.c ${pairs} ${tiles})
endif()

target_link_libraries(zlua_runtime PUBLIC ${SLEEF_LIBRARY})
