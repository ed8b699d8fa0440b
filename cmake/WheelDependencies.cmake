# Finds LibTorch, MPI and CUDA for a wheel. packaging/wheel/wheel_backend.py sets these variables.
set(LOCKSTEP_TORCH_BUILD "" CACHE STRING "The name of that PyTorch's build, such as 2.11.0+cu130")
set(LOCKSTEP_TORCH_CUDA "" CACHE STRING "The CUDA that it was built for, such as 13.0")
set(LOCKSTEP_WHEEL_MPI "" CACHE PATH "The prefix of the Open MPI that goes into the wheel")

function(import_library target file includes)
  if(NOT EXISTS "${file}")
    message(FATAL_ERROR "${file} is missing")
  endif()
  add_library(${target} SHARED IMPORTED)
  set_target_properties(${target} PROPERTIES
    IMPORTED_LOCATION "${file}" INTERFACE_INCLUDE_DIRECTORIES "${includes}")
endfunction()

import_library(MPI::MPI_C "${LOCKSTEP_WHEEL_MPI}/lib/libmpi.so.40" "${LOCKSTEP_WHEEL_MPI}/include")

# PyTorch's own CMake files demand a whole CUDA toolkit, of which lockstep needs nothing. Its folder
# of headers has other libraries' too, such as fmt's, which must not hide the ones that are linked.
get_target_property(TORCH_INCLUDE_DIRS fmt::fmt INTERFACE_INCLUDE_DIRECTORIES)
list(APPEND TORCH_INCLUDE_DIRS
  "${LOCKSTEP_TORCH}/include" "${LOCKSTEP_TORCH}/include/torch/csrc/api/include")
set(TORCH_LIBRARIES torch)
add_library(torch INTERFACE IMPORTED)
foreach(name torch_cpu c10)
  import_library(${name} "${LOCKSTEP_TORCH}/lib/lib${name}.so" "${TORCH_INCLUDE_DIRS}")
  target_link_libraries(torch INTERFACE ${name})
endforeach()
# Nothing calls libtorch.so, but it loads the libraries of PyTorch's devices, which then register.
target_link_options(torch INTERFACE
  "LINKER:--push-state,--no-as-needed,${LOCKSTEP_TORCH}/lib/libtorch.so,--pop-state")

# The wheel gets the libraries that the program finds first. These must be the ones that were
# linked, though a conda PyTorch lies among others of the same names.
cmake_path(GET ZLIB_LIBRARY_RELEASE PARENT_PATH linked_libraries)
list(PREPEND CMAKE_BUILD_RPATH "${linked_libraries}")

# The optional CUDA kernels need an nvcc of PyTorch's major version that takes our compiler.
set(LOCKSTEP_CUDA_KERNELS OFF)
if(LOCKSTEP_TORCH_CUDA)
  if(NOT DEFINED ENV{CUDAARCHS})
    # The driver compiles the PTX for any other GPU.
    set(CMAKE_CUDA_ARCHITECTURES "75-virtual;80-real;90-real" CACHE STRING "")
  endif()
  set(ENV{CUDAHOSTCXX} "${CMAKE_CXX_COMPILER}")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    enable_language(CUDA)
    string(REGEX MATCH "^[0-9]+" major "${LOCKSTEP_TORCH_CUDA}")
    if(CMAKE_CUDA_COMPILER_VERSION MATCHES "^${major}\\.")
      set(LOCKSTEP_CUDA_KERNELS ON)
      import_library(c10_cuda "${LOCKSTEP_TORCH}/lib/libc10_cuda.so" "${TORCH_INCLUDE_DIRS}")
      # CUDA's runtime is linked statically, since only PyTorch knows where its own copy is. PyTorch
      # must go on calling that copy.
      target_link_options(c10_cuda INTERFACE LINKER:--exclude-libs=libcudart_static.a)
    endif()
  else()
    unset(CMAKE_CUDA_COMPILER CACHE)  # The next build then looks again.
  endif()
  message(STATUS "Optional CUDA kernels, for CUDA ${LOCKSTEP_TORCH_CUDA}: ${LOCKSTEP_CUDA_KERNELS}")
endif()
