lockstep_library(models TORCH *.cpp */*.cpp DEPENDS media nn)
