file(GLOB plain CONFIGURE_DEPENDS *.cpp)
list(FILTER plain EXCLUDE REGEX "/(layout|saver)\\.cpp$")
lockstep_library(run COLD PLAIN ${plain} TORCH layout.cpp saver.cpp DEPENDS device loader optim
  LINKS Crc32c::crc32c)
