cmake_minimum_required(VERSION 3.18)
project(race_packages LANGUAGES CXX)
find_package(kiln REQUIRED)

add_executable(race race.cpp)
target_include_directories(race PRIVATE ../../examples/cpp)
target_link_libraries(race PRIVATE kiln::torch)
