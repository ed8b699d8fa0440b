# lockstep-run also starts on hosts that have none of our libraries, such as one that runs lockstep
# in a container. So it needs only the C library, and compiles the few files of others that it uses.
set_property(DIRECTORY PROPERTY LINK_OPTIONS "")
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
add_library(lockstep_supervisor STATIC ${sources}
  ../core/host.cpp ../core/processes.cpp ../comm/launcher.cpp)
add_executable(lockstep-run main.cpp)
target_include_directories(lockstep_supervisor PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(lockstep_supervisor PRIVATE fmt::fmt-header-only Threads::Threads ${CMAKE_DL_LIBS})
target_link_libraries(lockstep-run PRIVATE lockstep_supervisor fmt::fmt-header-only)
foreach(target lockstep_supervisor lockstep-run)
  target_compile_options(${target} PRIVATE ${cold_options}
    $<TARGET_PROPERTY:lockstep_settings,INTERFACE_COMPILE_OPTIONS>)
endforeach()

include(CheckLinkerFlag)
check_linker_flag(CXX "-static-libstdc++;-static-libgcc" LOCKSTEP_HAS_STATIC_LIBSTDCXX)
if(LOCKSTEP_HAS_STATIC_LIBSTDCXX)
  target_link_options(lockstep-run PRIVATE -static-libstdc++ -static-libgcc
    $<$<CONFIG:Release>:-s>)
endif()
