lockstep_library(comm
  PLAIN bucket_log.cpp device_choice.cpp launcher.cpp partition.cpp sum_*.cpp watchdog.cpp mpi/*.cpp
        nccl/api.cpp
  TORCH *.cpp nccl/*.cpp
  DEPENDS device
  LINKS MPI::MPI_C)
target_compile_definitions(lockstep_comm_plain PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
