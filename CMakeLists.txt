cmake_minimum_required(VERSION 3.25)
project(stagebench LANGUAGES CXX)

include(csrc/cpu/library.cmake)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
nanobind_add_module(_native NOMINSIZE ${binding_sources})
add_subdirectory(csrc/cuda)
target_link_libraries(_native PRIVATE cpu stacked_step)
