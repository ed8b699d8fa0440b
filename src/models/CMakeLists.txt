lockstep_library(models TORCH *.cpp */*.cpp DEPENDS nn)
