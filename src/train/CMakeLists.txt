lockstep_library(train COLD
  PLAIN run/*.cpp recipe/source.cpp recipe/overrides.cpp recipe/changes.cpp
  TORCH *.cpp engine/*.cpp recipe/*.cpp
  DEPENDS comm store models optim pipeline)
