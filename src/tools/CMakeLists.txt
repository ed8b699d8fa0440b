lockstep_library(tools COLD PLAIN curve.cpp summary*.cpp TORCH *.cpp DEPENDS infer)
