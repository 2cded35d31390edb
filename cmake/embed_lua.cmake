# embed_lua(OUTPUT ROOT FILES...) writes the table of runtime/embed/embedded.h to OUTPUT, naming each
# module by its path under ROOT. The build reruns this file as a script when a module changes.
if(NOT CMAKE_SCRIPT_MODE_FILE)
  function(embed_lua output root)
    # The list is a file of its own so that removing a module also counts as a change.
    set(list_file ${CMAKE_CURRENT_BINARY_DIR}/${output}.list)
    file(CONFIGURE OUTPUT ${list_file} CONTENT "@ARGN@" @ONLY)
    add_custom_command(
      OUTPUT ${output}
      COMMAND ${CMAKE_COMMAND} -Doutput=${output} -Droot=${root} -Dlist_file=${list_file}
              -P ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
      DEPENDS ${ARGN} ${list_file} ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
      VERBATIM)
  endfunction()
  return()
endif()

file(READ ${list_file} files)
string(STRIP "${files}" files)
set(table "#include \"embed/embedded.h\"\n\nconst zl_embedded_module zl_embedded_modules[] = {\n")
foreach(file ${files})
  file(RELATIVE_PATH path ${root} ${file})
  string(REGEX REPLACE "(/init)?\\.lua$" "" name "${path}")
  string(REPLACE "/" "." name "${name}")
  file(SIZE ${file} size)
  file(READ ${file} source HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" source "${source}")
  string(APPEND table "    {\"${name}\", \"${path}\", \"${source}\", ${size}},\n")
endforeach()
file(WRITE ${output} "${table}    {NULL, NULL, NULL, 0},\n};\n")
