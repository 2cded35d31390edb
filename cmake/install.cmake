# What `cmake --install` and the .deb hold.
include(CMakePackageConfigHelpers)

installed_path(libraries ${CMAKE_INSTALL_BINDIR} ${CMAKE_INSTALL_LIBDIR})
string(REGEX REPLACE "^\\." "$ORIGIN" libraries ${libraries})
set_property(TARGET zlua APPEND PROPERTY INSTALL_RPATH ${libraries})
# These add only folders that the loader would not search, such as those of a cluster's own MPI.
set_target_properties(zlua libzlua zlua_module PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
set_target_properties(libzlua PROPERTIES EXPORT_NAME zlua)

install(TARGETS zlua)
install(TARGETS libzlua EXPORT zlua INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS zlua_module DESTINATION ${ZLUA_LUA_MODULE_DIR})
install(PROGRAMS $<TARGET_FILE:zlua_parquet> DESTINATION ${CMAKE_INSTALL_LIBDIR})
if(TARGET zlua_cuda)
  get_target_property(cuda_folders zlua_cuda BUILD_RPATH)
  set_target_properties(zlua_cuda PROPERTIES INSTALL_RPATH "${cuda_folders}")
  install(TARGETS zlua_cuda DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
install(FILES runtime/include/zlua.h TYPE INCLUDE)

file(GLOB scripts CONFIGURE_DEPENDS scripts/*.lua scripts/*.txt)
install(FILES ${scripts} DESTINATION ${shipped_dir}/scripts)
install(DIRECTORY scripts/examples DESTINATION ${shipped_dir}/scripts)
install(DIRECTORY lua DESTINATION ${shipped_dir}) # only for editors: the library has its own copy
install(FILES README.md TYPE DOC)
install(DIRECTORY docs TYPE DOC)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/zlua)
install(EXPORT zlua NAMESPACE zlua:: FILE zluaConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(zluaConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/zluaConfigVersion.cmake DESTINATION ${package_dir})

installed_path(headers ${CMAKE_INSTALL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_INCLUDEDIR})
string(REGEX REPLACE "^\\." "\${pcfiledir}" headers ${headers})
configure_file(cmake/zlua.pc.in zlua.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/zlua.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGING_INSTALL_PREFIX ${CMAKE_INSTALL_PREFIX})
set(CPACK_PACKAGE_CONTACT "The zlua maintainers" CACHE STRING "The .deb's maintainer")
set(CPACK_PACKAGE_DESCRIPTION "\
An embeddable C runtime with a LuaJIT front end. It shards a model over MPI
ranks, and moves it between GPU, RAM and disk within a memory budget.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# What no binary names: libraries that are loaded on first use, Lua's parsers, and mpirun.
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libcsv3, libcurl4 | libcurl4t64, libedit2, libzstd1, \
lua-argparse, lua-lpeg, openmpi-bin")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "ca-certificates, lua-busted")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libdlpack-dev, libluajit-5.1-dev, luajit")
include(CPack)
