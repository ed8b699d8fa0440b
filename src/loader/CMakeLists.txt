lockstep_library(loader PLAIN augment/*_kernel.cpp TORCH *.cpp augment/*.cpp DEPENDS config signal store)
