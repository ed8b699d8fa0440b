lockstep_library(pipeline TORCH *.cpp injectors/*.cpp losses/*.cpp DEPENDS media nn)
