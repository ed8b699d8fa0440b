lockstep_library(cli COLD PLAIN parser.cpp TORCH commands/*.cpp DEPENDS train)
target_link_libraries(lockstep_cli_plain PRIVATE CLI11::CLI11)
target_compile_definitions(lockstep_cli_plain PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")

add_executable(lockstep main.cpp)
target_link_libraries(lockstep PRIVATE lockstep_cli)
