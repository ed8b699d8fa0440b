# NVIDIA's libraries are found at run time, so this folder needs no CUDA toolkit.
lockstep_library(device
  PLAIN affinity.cpp cuda_driver.cpp shared_library.cpp
  TORCH *.cpp
  DEPENDS core
  LINKS ${CMAKE_DL_LIBS})
