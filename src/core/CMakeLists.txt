lockstep_library(core
  PLAIN *.cpp
  TORCH tensor/*.cpp
  LINKS PkgConfig::xxhash nlohmann_json::nlohmann_json ${UTF8PROC_LIBRARY} ${CMAKE_DL_LIBS})

find_package(OpenMP REQUIRED COMPONENTS CXX)
set_source_files_properties(tensor/parallel.cpp PROPERTIES
  COMPILE_FLAGS ${OpenMP_CXX_FLAGS} SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)
target_link_options(lockstep_core INTERFACE $<HOST_LINK:${OpenMP_CXX_FLAGS}>)
