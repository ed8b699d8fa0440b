lockstep_library(pipeline COLD
  PLAIN metrics/*_kernel.cpp
  TORCH *.cpp injectors/*.cpp losses/*.cpp metrics/*.cpp
  DEPENDS signal nn)
