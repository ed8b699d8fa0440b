lockstep_library(comm
  PLAIN bucket_log.cpp launcher.cpp partition.cpp sum_*.cpp watchdog.cpp mpi/*.cpp nccl/api.cpp
  TORCH *.cpp nccl/*.cpp
  DEPENDS device
  LINKS MPI::MPI_C)
