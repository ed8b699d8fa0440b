# What `cmake --install` and CPack ship. Everything finds the rest relative to itself, so the folders
# below the prefix are fixed.

# Libraries are sought in the prefix first, then where the build found them. The build's program is
# linked that way too, so installing leaves its bytes alone: to exact mode, both are one build.
set_target_properties(lockstep PROPERTIES
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON)
set_property(TARGET lockstep PROPERTY INSTALL_RPATH "$ORIGIN/../lib" ${CMAKE_INSTALL_RPATH})
install(TARGETS lockstep DESTINATION bin)
install(TARGETS lockstep-run DESTINATION bin)

install(DIRECTORY configs DESTINATION share/lockstep)
set(share share)
include(cmake/InstallShare.cmake)

# The packages that an archive needs beside it: the build's own, less the tools.
if(LOCKSTEP_CUDA)
  set(flavour cuda)
  set(environment_file ${PROJECT_SOURCE_DIR}/environment-cuda.yml)
else()
  set(flavour cpu)
  set(environment_file ${PROJECT_SOURCE_DIR}/environment.yml)
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${environment_file})
file(STRINGS ${environment_file} packages REGEX "^  - ")
list(FILTER packages EXCLUDE REGEX "- (gxx_linux-64|cmake|ninja|ccache|mold|pkg-config|gtest|gmock|\
rapidcheck|cli11|nlohmann_json|mkl-devel|python|numpy|cuda-nvcc|.*-dev)(=|$)")
list(JOIN packages "\n" packages)
if(LOCKSTEP_CUDA AND CUDAToolkit_VERSION_MAJOR)
  set(cuda ${CUDAToolkit_VERSION_MAJOR}.${CUDAToolkit_VERSION_MINOR})
  string(REPLACE "." "" digits ${cuda})
  string(REGEX REPLACE "=cuda[0-9]+" "=cuda${digits}" packages "${packages}")
  string(REGEX REPLACE "cuda-version=[0-9.]+" "cuda-version=${cuda}" packages "${packages}")
endif()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/install/environment.yml CONTENT
"# The libraries that lockstep runs on, if launch/setup built it.
name: lockstep
channels: [conda-forge, nodefaults]
dependencies:
${packages}
")
install(FILES ${PROJECT_BINARY_DIR}/install/environment.yml DESTINATION share/lockstep)

if(NOT CMAKE_CROSSCOMPILING)
  install(CODE "set(scratch [[${PROJECT_BINARY_DIR}/install]])
                set(share \"\${CMAKE_INSTALL_PREFIX}/share\")
                set(program [[$<TARGET_FILE:lockstep>]])")
  install(SCRIPT cmake/InstallCompletion.cmake)
endif()

# For outside programs: the headers, and the very libraries that lockstep is linked from.
set(archives)
get_directory_property(folders SUBDIRECTORIES)
foreach(folder IN LISTS folders)
  get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(type ${target} TYPE)
    if(type STREQUAL STATIC_LIBRARY)
      list(APPEND archives ${target})
    endif()
  endforeach()
endforeach()
list(REMOVE_ITEM archives lockstep_supervisor)
install(TARGETS ${archives} DESTINATION lib/lockstep)
install(DIRECTORY include/lockstep DESTINATION include)

include(CMakePackageConfigHelpers)
configure_file(cmake/lockstepConfig.cmake.in install/lockstepConfig.cmake @ONLY)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/install/lockstepConfigVersion.cmake
  COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/install/lockstepConfig.cmake
  ${PROJECT_BINARY_DIR}/install/lockstepConfigVersion.cmake DESTINATION lib/cmake/lockstep)

set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_FILE_NAME lockstep-${PROJECT_VERSION}-${flavour}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR})
set(CPACK_SOURCE_GENERATOR "")
include(CPack)
