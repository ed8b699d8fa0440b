if(POLICY CMP0207)
  cmake_policy(SET CMP0207 NEW)
endif()

# bundle(FOLDER PROGRAM...) runs during an install, with ${strip} and ${CMAKE_OBJDUMP} set.
#
# It copies the programs to FOLDER of the prefix, and the libraries that they need to lib/. PyTorch,
# its OpenMP, MPI and the C library are left to the place where they run. The C++ library is copied,
# because a system's may be older than our compiler. PyTorch then shares that one copy.
function(bundle folder)
  file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${ARGN} RESOLVED_DEPENDENCIES_VAR libraries
    PRE_EXCLUDE_REGEXES "^lib(torch|c10|gomp|mpi)[._]" "^ld-linux"
                        "^lib(c|m|mvec|dl|rt|pthread|resolv|util)\\.so")
  foreach(file IN LISTS ARGN)
    bundle_file("${file}" "${CMAKE_INSTALL_PREFIX}/${folder}")
  endforeach()
  foreach(file IN LISTS libraries)
    bundle_file("${file}" "${CMAKE_INSTALL_PREFIX}/lib")
  endforeach()
endfunction()

# A wheel cannot hold links, so a library gets the name under which it is sought.
function(bundle_file file folder)
  cmake_path(GET file FILENAME name)
  file(MAKE_DIRECTORY "${folder}")
  execute_process(COMMAND "${strip}" --strip-unneeded -o "${folder}/${name}" "${file}"
    COMMAND_ERROR_IS_FATAL ANY)
  # The compiler adds its own environment to a search path, which CMake would leave there.
  execute_process(COMMAND patchelf --force-rpath --set-rpath "$ORIGIN/../lib" "${folder}/${name}"
    COMMAND_ERROR_IS_FATAL ANY)
endfunction()
