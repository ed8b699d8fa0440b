lockstep_library(loader PLAIN table_record.cpp augment/*_kernel.cpp TORCH *.cpp augment/*.cpp
  DEPENDS config signal store)
