lockstep_library(infer COLD TORCH *.cpp DEPENDS engine)
