lockstep_library(nn PLAIN kernels/*.cpp TORCH *.cpp DEPENDS core)

set_property(SOURCE kernels/avx2_kernel.cpp kernels/avx512_kernel.cpp kernels/portable_kernel.cpp
  APPEND PROPERTY COMPILE_OPTIONS -ffp-contract=fast -Wno-psabi)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_property(SOURCE kernels/avx2_kernel.cpp APPEND PROPERTY COMPILE_OPTIONS -mavx2 -mfma)
  set_property(SOURCE kernels/avx512_kernel.cpp APPEND PROPERTY COMPILE_OPTIONS
    -mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma)
endif()
