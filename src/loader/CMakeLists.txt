lockstep_library(loader TORCH *.cpp DEPENDS config store)
