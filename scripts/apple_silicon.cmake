# A toolchain file that builds for macOS on Arm from any machine, with the clang and the macOS headers of the
# package `ziglang`. It shows that the code compiles and links there. The module has this machine's Python headers.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_CXX_COMPILER python-zig c++ -target aarch64-macos CACHE STRING "")
set(CMAKE_COMPILE_WARNING_AS_ERROR ON)

# GNU's archives are not Apple's, and zig cannot read nanobind's list of Python's symbols.
# CMake reads this file again after it has set its own rules.
set(CMAKE_USER_MAKE_RULES_OVERRIDE ${CMAKE_CURRENT_LIST_FILE})
set(CMAKE_CXX_CREATE_STATIC_LIBRARY "<CMAKE_COMMAND> -E rm -f <TARGET>" "python-zig ar qcs <TARGET> <OBJECTS>")
set(CMAKE_CXX_CREATE_SHARED_MODULE "<CMAKE_CXX_COMPILER> -shared -undefined dynamic_lookup -o <TARGET> <OBJECTS> <LINK_LIBRARIES>")
