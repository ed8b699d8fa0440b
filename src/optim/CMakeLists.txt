lockstep_library(optim PLAIN *_kernel.cpp TORCH *.cpp DEPENDS core)
