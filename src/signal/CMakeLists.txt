lockstep_library(signal TORCH *.cpp DEPENDS config media)
