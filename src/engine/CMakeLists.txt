lockstep_library(engine COLD TORCH *.cpp DEPENDS comm recipe)
