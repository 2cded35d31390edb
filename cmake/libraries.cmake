# The runtime is linked twice: with LuaJIT as libzlua, and without it as the Lua module, which uses
# the Lua of the interpreter that loads it. Both find zlua's other files from where they are.
include(GNUInstallDirs)
set(ZLUA_LUA_MODULE_DIR ${CMAKE_INSTALL_LIBDIR}/lua/5.1 CACHE STRING
  "Where the Lua module is installed, under the prefix")
option(ZLUA_RELOCATABLE
  "Turn off for a tool that, like LuaRocks, moves the executable and the Lua module apart" ON)
set(shipped_dir ${CMAKE_INSTALL_DATADIR}/zlua)

# Sets `result` to the way from one installed folder to another.
function(installed_path result from to)
  get_filename_component(from ${from} ABSOLUTE BASE_DIR ${CMAKE_INSTALL_PREFIX})
  get_filename_component(path ${to} ABSOLUTE BASE_DIR ${CMAKE_INSTALL_PREFIX})
  if(ZLUA_RELOCATABLE)
    file(RELATIVE_PATH path ${from} ${path})
    set(path ./${path})
  endif()
  set(${result} ${path} PARENT_SCOPE)
endfunction()

function(link_runtime target kind folder)
  installed_path(libraries ${folder} ${CMAKE_INSTALL_LIBDIR})
  installed_path(shipped ${CMAKE_INSTALL_LIBDIR} ${shipped_dir})
  add_library(${target} ${kind} runtime/base/shipped.c)
  target_compile_definitions(${target} PRIVATE
    ZL_LIBRARY_FOLDER="${libraries}" ZL_SHIPPED_FOLDER="${shipped}")
  target_link_libraries(${target} PRIVATE zlua_runtime)
  # An exported tensor's deleter may run after its Lua state has closed and unloaded the module.
  target_link_options(${target} PRIVATE LINKER:-z,nodelete)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME zlua)
endfunction()

link_runtime(libzlua SHARED ${CMAKE_INSTALL_LIBDIR})
target_link_libraries(libzlua PRIVATE PkgConfig::LUAJIT)
set_target_properties(libzlua PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

link_runtime(zlua_module MODULE ${ZLUA_LUA_MODULE_DIR})
set_target_properties(zlua_module PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY lua/5.1)

# In a build tree the shipped files are the checkout's own.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/shipped)
foreach(folder scripts lua)
  file(RELATIVE_PATH original ${PROJECT_BINARY_DIR}/shipped ${PROJECT_SOURCE_DIR}/${folder})
  file(CREATE_LINK ${original} ${PROJECT_BINARY_DIR}/shipped/${folder} SYMBOLIC)
endforeach()
