lockstep_library(kernels PLAIN cpu/*.cpp TORCH *.cpp gpu/*.cpp tuned/*.cpp DEPENDS core)

set_property(SOURCE cpu/avx2_kernel.cpp cpu/avx512_kernel.cpp cpu/portable_kernel.cpp
  APPEND PROPERTY COMPILE_OPTIONS -ffp-contract=fast -Wno-psabi)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_property(SOURCE cpu/avx2_kernel.cpp APPEND PROPERTY COMPILE_OPTIONS -mavx2 -mfma)
  set_property(SOURCE cpu/avx512_kernel.cpp APPEND PROPERTY COMPILE_OPTIONS
    -mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma)
endif()

# What gpu/kernel.h declares: all that differs between the flavours.
if(LOCKSTEP_CUDA_KERNELS)
  add_library(lockstep_gpu_kernels STATIC gpu/cuda/launch.cu)
  set_target_properties(lockstep_gpu_kernels PROPERTIES
    CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
  if(NOT LOCKSTEP_TORCH)
    set_target_properties(lockstep_gpu_kernels PROPERTIES CUDA_RUNTIME_LIBRARY Shared)
  endif()
  target_compile_options(lockstep_gpu_kernels PRIVATE
    $<$<BOOL:${LOCKSTEP_WERROR}>:--Werror=all-warnings>)
  target_link_libraries(lockstep_gpu_kernels PRIVATE c10_cuda)
else()
  add_library(lockstep_gpu_kernels STATIC gpu/no_cuda/launch.cpp)
endif()
target_include_directories(lockstep_gpu_kernels SYSTEM PRIVATE ${TORCH_INCLUDE_DIRS})
target_link_libraries(lockstep_gpu_kernels PRIVATE lockstep_settings)
target_link_libraries(lockstep_kernels PRIVATE lockstep_gpu_kernels)
