# The Parquet reader lives beside libzlua, and looks there for libduckdb before the system's folders.
add_executable(zlua_parquet main.c columns.c
  ../base/cgroups.c ../base/library.c ../base/process.c ../base/setting.c ../base/status.c)
target_link_libraries(zlua_parquet PRIVATE m ${CMAKE_DL_LIBS})
# A sanitizer's shadow memory would not fit under the limit that it sets itself.
target_compile_options(zlua_parquet PRIVATE ${relative_names} -fno-sanitize=all)
target_link_options(zlua_parquet PRIVATE -fno-sanitize=all)
set_target_properties(zlua_parquet PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN/duckdb/lib;$ORIGIN")
add_dependencies(libzlua zlua_parquet)
