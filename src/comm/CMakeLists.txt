lockstep_library(comm TORCH *.cpp DEPENDS core LINKS MPI::MPI_C)
