lockstep_library(cli COLD PLAIN parser.cpp completion.cpp TORCH commands/*.cpp DEPENDS train tools)
target_link_libraries(lockstep_cli_plain PRIVATE CLI11::CLI11)
target_compile_definitions(lockstep_cli_plain PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")

# What include/lockstep declares. Only outside programs link it.
lockstep_library(api COLD TORCH api/*.cpp DEPENDS cli)
target_include_directories(lockstep_api PUBLIC ${PROJECT_SOURCE_DIR}/include)

add_executable(lockstep main.cpp)
target_link_libraries(lockstep PRIVATE lockstep_cli)
# So that the one target builds everything that is installed.
add_dependencies(lockstep lockstep-run)
if(NOT LOCKSTEP_TORCH)
  add_dependencies(lockstep lockstep_api lockstep_api_plain)
endif()
