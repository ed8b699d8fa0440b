if(POLICY CMP0207)
  cmake_policy(SET CMP0207 NEW)
endif()

# bundle(FOLDER PROGRAM...) runs during an install, with ${strip} and ${CMAKE_OBJDUMP} set.
#
# It copies the programs to FOLDER of the prefix, and the libraries that they need to lib/. PyTorch,
# its OpenMP, MPI and the C library are left to the place where they run. The C++ library is copied,
# because a system's may be older than our compiler. PyTorch then shares that one copy, and MPI
# shares zlib. The others get names of their own, since Python may have loaded other versions.
function(bundle folder)
  file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${ARGN} RESOLVED_DEPENDENCIES_VAR libraries
    PRE_EXCLUDE_REGEXES "^lib(torch|c10|gomp|mpi)[._]" "^ld-linux"
                        "^lib(c|m|mvec|dl|rt|pthread|resolv|util)\\.so")
  set(renames)
  foreach(file IN LISTS libraries)
    cmake_path(GET file FILENAME name)
    bundled_name(${name} own)
    if(NOT own STREQUAL name)
      list(APPEND renames --replace-needed ${name} ${own})
    endif()
  endforeach()
  foreach(file IN LISTS ARGN)
    cmake_path(GET file FILENAME name)
    bundle_file("${file}" "${CMAKE_INSTALL_PREFIX}/${folder}/${name}" ${renames})
  endforeach()
  foreach(file IN LISTS libraries)
    cmake_path(GET file FILENAME name)
    bundled_name(${name} own)
    bundle_file("${file}" "${CMAKE_INSTALL_PREFIX}/lib/${own}" --set-soname ${own} ${renames})
  endforeach()
endfunction()

function(bundled_name name result)
  if(NOT name MATCHES "^lib(stdc\\+\\+|gcc_s|z)\\.")
    string(REPLACE ".so" "-lockstep.so" name ${name})
  endif()
  set(${result} ${name} PARENT_SCOPE)
endfunction()

# bundle_file(FILE COPY PATCHELF_OPTION...). A wheel cannot hold links, so this follows them.
function(bundle_file file copy)
  cmake_path(GET copy PARENT_PATH folder)
  file(MAKE_DIRECTORY "${folder}")
  execute_process(COMMAND "${strip}" --strip-unneeded -o "${copy}" "${file}"
    COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND patchelf ${ARGN} "${copy}" COMMAND_ERROR_IS_FATAL ANY)
  # The compiler adds its own environment to a search path, which CMake would leave there.
  execute_process(COMMAND patchelf --force-rpath --set-rpath "$ORIGIN/../lib" "${copy}"
    COMMAND_ERROR_IS_FATAL ANY)
endfunction()
