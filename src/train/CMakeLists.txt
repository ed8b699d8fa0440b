lockstep_library(train TORCH *.cpp */*.cpp DEPENDS comm store models optim pipeline)
