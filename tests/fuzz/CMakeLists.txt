# The *_target.cpp files are linked twice: into fuzz_test, which replays their seeds and findings in
# every build, and under the fuzz preset into lockstep_fuzz. Neither needs LibTorch.
option(LOCKSTEP_FUZZ "Build the libFuzzer program, which needs Clang" OFF)

file(GLOB targets CONFIGURE_DEPENDS target.cpp *_target.cpp)
add_library(lockstep_fuzz_targets STATIC ${targets} ../support/files.cpp ../store/made_tars.cpp)
target_include_directories(lockstep_fuzz_targets PUBLIC ..)
target_link_libraries(lockstep_fuzz_targets PUBLIC lockstep_config_plain lockstep_store_plain GTest::gmock)
set_target_properties(lockstep_fuzz_targets PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
# Coverage of the targets' own code would only distract the fuzzer.
target_compile_options(lockstep_fuzz_targets PRIVATE -O0
  $<$<BOOL:${LOCKSTEP_FUZZ}>:-fno-sanitize=fuzzer-no-link>)

if(LOCKSTEP_FUZZ)
  # Not lockstep_recipe_plain, which would bring every kernel of every model with it.
  set(src ${PROJECT_SOURCE_DIR}/src)
  add_executable(lockstep_fuzz main.cpp
    ${src}/loader/table_record.cpp ${src}/run/manifest.cpp ${src}/run/checkpoints.cpp
    ${src}/recipe/overrides.cpp)
  target_link_libraries(lockstep_fuzz PRIVATE lockstep_fuzz_targets)
  target_link_options(lockstep_fuzz PRIVATE -fsanitize=fuzzer)
else()
  # Linked into nothing, but so the compiler and the linter see it.
  add_library(lockstep_fuzz_main OBJECT main.cpp)
  target_include_directories(lockstep_fuzz_main PRIVATE ..)
  target_link_libraries(lockstep_fuzz_main PRIVATE lockstep_settings)

  file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
  add_executable(fuzz_test ${tests})
  target_compile_options(fuzz_test PRIVATE -O0)
  target_link_libraries(fuzz_test PRIVATE
    lockstep_fuzz_targets lockstep_recipe_plain GTest::gtest_main)
  set_target_properties(fuzz_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_test(NAME fuzz COMMAND fuzz_test --gtest_brief=1)
  set_tests_properties(fuzz PROPERTIES ENVIRONMENT "${test_environment}" TIMEOUT 600)
endif()
