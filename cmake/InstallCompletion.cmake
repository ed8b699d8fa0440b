# Runs during an install. The program writes its own completion scripts, so they cannot go stale.
function(install_completion shell folder)
  execute_process(COMMAND "${program}" completion ${shell}
    OUTPUT_FILE "${scratch}/completion.${shell}" COMMAND_ERROR_IS_FATAL ANY)
  foreach(name IN LISTS ARGN)
    file(INSTALL "${scratch}/completion.${shell}"
      DESTINATION "${share}/${folder}" RENAME ${name})
  endforeach()
  set(CMAKE_INSTALL_MANIFEST_FILES "${CMAKE_INSTALL_MANIFEST_FILES}" PARENT_SCOPE)
endfunction()

# Bash and fish look for a file of the command's name.
install_completion(bash bash-completion/completions lockstep lockstep-run)
install_completion(fish fish/vendor_completions.d lockstep.fish lockstep-run.fish)
install_completion(zsh zsh/site-functions _lockstep)
