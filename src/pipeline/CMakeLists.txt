lockstep_library(pipeline COLD TORCH *.cpp injectors/*.cpp losses/*.cpp DEPENDS signal nn)
