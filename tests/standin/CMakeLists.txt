# An accelerator made of host memory, with stand-ins for NVIDIA's driver and NCCL; see docs/gpu.md.
# Tests preload it into the real programs.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(standin SHARED ${sources})
target_include_directories(standin PRIVATE ..)
target_link_libraries(standin PRIVATE lockstep_settings torch MPI::MPI_C)
target_compile_definitions(standin PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
target_compile_options(standin PRIVATE -O0)
set_target_properties(standin PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/.. UNITY_BUILD_BATCH_SIZE 0)
# Every operator passes through these, and they include little, so they are optimised.
set_source_files_properties(timeline.cpp PROPERTIES COMPILE_OPTIONS -O2)
