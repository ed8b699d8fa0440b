lockstep_library(nn PLAIN kernels/*.cpp TORCH *.cpp DEPENDS core)
