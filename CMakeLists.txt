cmake_minimum_required(VERSION 3.25)
project(lockstep VERSION 0.1.0 LANGUAGES C CXX)

option(LOCKSTEP_CUDA "Build the CUDA and NCCL flavour" OFF)
option(LOCKSTEP_TESTS "Build the tests and benchmarks" ON)
option(LOCKSTEP_WERROR "Treat the compiler's warnings as errors" OFF)
set(LOCKSTEP_TORCH "" CACHE PATH
  "The folder with lib/libtorch.so of a Python's PyTorch. If it is set, the build is for a wheel")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_UNITY_BUILD_RELOCATABLE ON)  # So that checkouts can share a compiler cache.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)
include(cmake/Embed.cmake)

# Each folder uses only those before it; tests/e2e/test_layout.py checks that.
set(LOCKSTEP_FOLDERS core config device comm supervisor media signal store loader kernels nn models
  optim pipeline run recipe engine infer train tools cli python)
foreach(folder IN LISTS LOCKSTEP_FOLDERS)
  add_subdirectory(src/${folder})
endforeach()

if(LOCKSTEP_TORCH)
  include(cmake/InstallWheel.cmake)
else()
  include(cmake/Install.cmake)
endif()

if(LOCKSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
