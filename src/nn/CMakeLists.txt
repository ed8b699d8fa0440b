lockstep_library(nn TORCH *.cpp DEPENDS config kernels)
