lockstep_library(pipeline COLD TORCH *.cpp injectors/*.cpp losses/*.cpp metrics/*.cpp
  DEPENDS signal nn)
