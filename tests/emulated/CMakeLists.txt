# The executor as a program of its own, for an instruction set that this machine lacks.
cmake_minimum_required(VERSION 3.25)
project(emulated LANGUAGES CXX)

set(avx512_flags -include ${CMAKE_CURRENT_LIST_DIR}/sixteen_lanes.h -Wno-psabi)
include(../../csrc/cpu/library.cmake)

add_executable(server server.cpp)
target_link_libraries(server PRIVATE cpu -static)
