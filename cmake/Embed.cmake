# lockstep_embed(TARGET NAME FILE) gives TARGET the function `EmbeddedFile NAME()`, which returns
# FILE's text (core/embedded.h). The program then needs no file beside it, however it is installed.
# The build runs this same file as a script, to write the source.

if(CMAKE_SCRIPT_MODE_FILE)
  file(READ ${input} text)
  file(SHA256 ${input} digest)
  string(REGEX REPLACE "(..)" "\\\\x\\1" digest ${digest})
  file(WRITE ${output} "#include \"core/embedded.h\"
namespace lockstep {
EmbeddedFile ${name}() { return {R\"embedded(${text})embedded\", {\"${digest}\", 32}}; }
}
")
  return()
endif()

function(lockstep_embed target name file)
  cmake_path(ABSOLUTE_PATH file)
  set(output ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  add_custom_command(OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} -Dname=${name} -Dinput=${file} -Doutput=${output}
      -P ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
    DEPENDS ${file} ${CMAKE_CURRENT_FUNCTION_LIST_FILE} VERBATIM)
  set_source_files_properties(${output} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_sources(${target} PRIVATE ${output})
endfunction()
