lockstep_library(recipe COLD
  PLAIN source.cpp overrides.cpp changes.cpp
  TORCH *.cpp
  DEPENDS models pipeline run)
