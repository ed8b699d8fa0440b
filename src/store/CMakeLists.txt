lockstep_library(store
  PLAIN *.cpp pack/*.cpp
  TORCH loader/*.cpp
  DEPENDS media
  LINKS lockstep_hdf5)
