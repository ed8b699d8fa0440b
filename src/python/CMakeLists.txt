# Python's extension module. It uses the stable ABI, so any Python's headers from 3.11 on will do.
set(versions python3.11 python3.12 python3.13 python3.14)
find_path(LOCKSTEP_PYTHON_HEADERS Python.h PATH_SUFFIXES ${versions})
if(NOT LOCKSTEP_PYTHON_HEADERS)
  message(STATUS "There is no Python.h, so recipes cannot name Python code")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(lockstep_native MODULE ${sources})
target_include_directories(lockstep_native SYSTEM PRIVATE ${LOCKSTEP_PYTHON_HEADERS})
target_link_libraries(lockstep_native PRIVATE lockstep_cli)
target_compile_options(lockstep_native PRIVATE ${cold_options})
# A script has loaded the system's C++ library by then, which may be older than our compiler. So the
# module has its own, and shows no symbol but its entry.
target_link_options(lockstep_native PRIVATE -static-libstdc++
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(lockstep_native PROPERTIES
  PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
add_dependencies(lockstep lockstep_native)
