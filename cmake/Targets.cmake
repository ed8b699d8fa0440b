# How a folder becomes a library. Sources are globbed, so a new file needs no edit here.

add_library(lockstep_settings INTERFACE)
target_include_directories(lockstep_settings INTERFACE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(lockstep_settings INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-pthread -Wall -Wextra -Wno-missing-field-initializers -Wno-dangling-reference>
  $<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${LOCKSTEP_WERROR}>>:-Werror>)
# The libraries also go into Python's extension module.
target_compile_options(lockstep_settings INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-fPIC -fno-semantic-interposition>
  $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-fPIC>)
target_link_libraries(lockstep_settings INTERFACE fmt::fmt Threads::Threads)

# LibTorch's headers take longer to parse than most files take to compile, so they are parsed once.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/empty.cpp CONTENT "")
foreach(pch lockstep_pch lockstep_cold_pch)
  add_library(${pch} OBJECT ${PROJECT_BINARY_DIR}/empty.cpp)
  target_link_libraries(${pch} PRIVATE lockstep_settings torch)
  target_precompile_headers(${pch} PRIVATE
    <ATen/ATen.h> <torch/csrc/autograd/custom_function.h> <fmt/format.h> <fmt/ranges.h> <filesystem>)
  set_target_properties(${pch} PROPERTIES UNITY_BUILD OFF)
endforeach()
# GCC takes a precompiled header only at the level of optimisation that made it.
set(cold_options $<$<CONFIG:Release>:-O1>)
target_compile_options(lockstep_cold_pch PRIVATE ${cold_options})

# lockstep_library(NAME [COLD] [PLAIN globs...] [TORCH globs...] [DEPENDS folders...]
#                  [LINKS libraries...])
#
# Makes lockstep_NAME. PLAIN sources include no LibTorch header, and also stand alone as
# lockstep_NAME_plain. Those named *_kernel.cpp are inner loops: they are always fully optimised
# and stay out of unity files, so that each may choose its instruction set. A COLD library only
# directs the work of others, and is optimised lightly, which shortens the build.
function(lockstep_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "COLD" "" "PLAIN;TORCH;DEPENDS;LINKS")
  set(target lockstep_${name})
  foreach(part PLAIN TORCH)
    set(${part}_sources)
    if(arg_${part})
      file(GLOB ${part}_sources CONFIGURE_DEPENDS ${arg_${part}})
    endif()
  endforeach()
  list(REMOVE_ITEM TORCH_sources "" ${PLAIN_sources})

  set(kernels ${PLAIN_sources})
  list(FILTER kernels INCLUDE REGEX "_kernel\\.cpp$")
  set_source_files_properties(${kernels} PROPERTIES
    SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS "-O3;-fno-math-errno;-fno-trapping-math")

  set_source_files_properties(${PROJECT_BINARY_DIR}/empty.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  foreach(part PLAIN TORCH)
    if(NOT ${part}_sources)
      set(${part}_sources ${PROJECT_BINARY_DIR}/empty.cpp)
    endif()
  endforeach()
  add_library(${target}_plain STATIC ${PLAIN_sources})
  add_library(${target} STATIC ${TORCH_sources})
  target_link_libraries(${target}_plain PUBLIC lockstep_settings ${arg_LINKS})
  target_link_libraries(${target} PUBLIC ${target}_plain torch)
  if(arg_COLD)
    target_compile_options(${target} PRIVATE ${cold_options})
    target_compile_options(${target}_plain PRIVATE ${cold_options})
    target_precompile_headers(${target} REUSE_FROM lockstep_cold_pch)
  else()
    target_precompile_headers(${target} REUSE_FROM lockstep_pch)
  endif()
  foreach(folder IN LISTS arg_DEPENDS)
    target_link_libraries(${target}_plain PUBLIC lockstep_${folder}_plain)
    target_link_libraries(${target} PUBLIC lockstep_${folder})
  endforeach()
  set_target_properties(${target} ${target}_plain PROPERTIES OPTIMIZE_DEPENDENCIES ON)
endfunction()
