# launch/kit runs this to copy the test programs, and their libraries, as the wheel's are copied.
cmake_minimum_required(VERSION 3.25)
include(${CMAKE_CURRENT_LIST_DIR}/../../cmake/Bundle.cmake)
bundle(tests ${programs})
