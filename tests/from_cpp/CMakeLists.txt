cmake_minimum_required(VERSION 3.18)
project(from_cpp LANGUAGES C CXX)
find_package(kiln REQUIRED)
add_subdirectory(../../examples/cpp examples)

add_executable(odd_inputs odd_inputs.cpp)
target_link_libraries(odd_inputs PRIVATE kiln::torch)

add_executable(list_inputs list_inputs.c)
target_link_libraries(list_inputs PRIVATE kiln::runtime)

add_executable(own_host own_host.c)
target_link_libraries(own_host PRIVATE kiln::runtime)
