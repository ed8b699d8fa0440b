lockstep_library(train COLD TORCH *.cpp DEPENDS infer)
