lockstep_library(core
  PLAIN *.cpp
  TORCH tensor/*.cpp
  LINKS PkgConfig::xxhash nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus)
