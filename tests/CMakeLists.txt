# tests/FOLDER/*_test.cpp become FOLDER_test. Those named *_ranks_test.cpp become FOLDER_ranks_test
# instead, which runs on 1 to 4 ranks. Other sources in the folder go into both.
# For `launch/test unit FOLDER`, the target FOLDER_tests builds both, and their label is FOLDER.
find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

# Optimising test bodies would double the build time and speed up nothing.
add_library(lockstep_test_settings INTERFACE)
target_compile_options(lockstep_test_settings INTERFACE -O0)
target_include_directories(lockstep_test_settings INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(lockstep_test_settings INTERFACE lockstep_config GTest::gmock rapidcheck)

file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
list(FILTER support EXCLUDE REGEX "_main\\.cpp$")
add_library(lockstep_test_support STATIC ${support})
target_link_libraries(lockstep_test_support PUBLIC lockstep_test_settings)
target_precompile_headers(lockstep_test_support PRIVATE
  <ATen/ATen.h> <torch/csrc/autograd/custom_function.h> <fmt/format.h> <fmt/ranges.h>
  <filesystem> <gtest/gtest.h> <gmock/gmock.h> <nlohmann/json.hpp>)

set(test_environment LOCKSTEP_SOURCE_DIR=${PROJECT_SOURCE_DIR} RC_PARAMS=seed=1 OMP_NUM_THREADS=1
  UCX_MEM_EVENTS=no)

function(lockstep_test_program name library)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE ${library} lockstep_test_support)
  target_precompile_headers(${name} REUSE_FROM lockstep_test_support)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endfunction()

function(lockstep_test name folder)
  add_test(NAME ${name} COMMAND ${ARGN} --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "${test_environment}" TIMEOUT 600 LABELS ${folder})
endfunction()

function(lockstep_ranks_test folder ranks)
  lockstep_test(${folder}_on_${ranks}_ranks ${folder}
    $<TARGET_FILE:lockstep-run> -n ${ranks} --program $<TARGET_FILE:${folder}_ranks_test>)
endfunction()

foreach(folder IN LISTS LOCKSTEP_FOLDERS)
  file(GLOB helpers CONFIGURE_DEPENDS ${folder}/*.cpp)
  file(GLOB tests CONFIGURE_DEPENDS ${folder}/*_test.cpp)
  file(GLOB ranks_tests CONFIGURE_DEPENDS ${folder}/*_ranks_test.cpp)
  list(REMOVE_ITEM helpers "" ${tests})
  list(REMOVE_ITEM tests "" ${ranks_tests})
  add_custom_target(${folder}_tests)
  if(tests)
    lockstep_test_program(${folder}_test lockstep_${folder} ${tests} ${helpers})
    target_link_libraries(${folder}_test PRIVATE GTest::gtest_main)
    add_dependencies(${folder}_tests ${folder}_test)
    lockstep_test(${folder} ${folder} ${folder}_test)
  endif()
  if(ranks_tests)
    lockstep_test_program(${folder}_ranks_test lockstep_${folder}
      ${ranks_tests} ${helpers} support/ranks_main.cpp)
    add_dependencies(${folder}_tests ${folder}_ranks_test)
    add_dependencies(${folder}_ranks_test lockstep-run)
    foreach(ranks 1 2 3 4)
      lockstep_ranks_test(${folder} ${ranks})
    endforeach()
  endif()
endforeach()

add_subdirectory(fuzz)
add_subdirectory(standin)
lockstep_test_program(standin_planted lockstep_comm standin/planted/main.cpp)

# The declarations of NVIDIA's functions are compared with its headers, where there are any.
find_path(NVIDIA_HEADERS nccl.h PATHS /usr/local/cuda/include NO_CMAKE_SYSTEM_PATH)
if(NVIDIA_HEADERS)
  target_include_directories(device_test SYSTEM PRIVATE ${NVIDIA_HEADERS})
endif()

# Weight norm runs one of the GPU kernels.
target_link_libraries(kernels_test PRIVATE lockstep_nn)
# The golden cases of some networks include optimiser steps.
target_link_libraries(models_test PRIVATE lockstep_optim)
# The loader's tests read stores that the store's tests know how to make.
target_sources(loader_test PRIVATE store/made_stores.cpp)
# Layers are tested on every set of kernels.
target_sources(models_test PRIVATE kernels/kernel_sets.cpp)
# These tests compile AVX-512's loops for any processor, whose calling convention then differs.
target_compile_options(kernels_test PRIVATE -Wno-psabi)
target_compile_options(models_test PRIVATE -Wno-psabi)

# Five ranks split seven and twelve micro-batches into the most subtrees.
lockstep_ranks_test(comm 5)
lockstep_test_program(comm_faults lockstep_comm comm/faults/main.cpp)
