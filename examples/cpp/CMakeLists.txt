# cmake -S examples/cpp -B build -DCMAKE_PREFIX_PATH=$(python -c "import kiln; print(kiln.cmake_prefix_path())")
# cmake --build build
cmake_minimum_required(VERSION 3.18)
project(run_package LANGUAGES CXX)
find_package(kiln REQUIRED)

add_executable(run_alone run_alone.cpp)
target_compile_features(run_alone PRIVATE cxx_std_17)
target_link_libraries(run_alone PRIVATE kiln::runtime)

find_package(Threads REQUIRED)
add_executable(generate generate.cpp)
target_compile_features(generate PRIVATE cxx_std_17)
target_link_libraries(generate PRIVATE kiln::runtime Threads::Threads)

add_executable(generate_with_cache generate_with_cache.cpp)
target_compile_features(generate_with_cache PRIVATE cxx_std_17)
target_link_libraries(generate_with_cache PRIVATE kiln::runtime)

if(TARGET kiln::torch)
  add_executable(run_with_torch run_with_torch.cpp)
  target_link_libraries(run_with_torch PRIVATE kiln::torch)
endif()
