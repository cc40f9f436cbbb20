cmake_minimum_required(VERSION 3.18)
project(race_packages LANGUAGES CXX)
find_package(kiln REQUIRED)
include_directories(../../examples/cpp)
set(CMAKE_CXX_STANDARD 17)

add_executable(race race.cpp)
target_link_libraries(race PRIVATE kiln::torch)

add_executable(once_kiln ../../examples/cpp/run_alone.cpp)
target_link_libraries(once_kiln PRIVATE kiln::runtime)

add_executable(once_inductor once_inductor.cpp)
target_link_libraries(once_inductor PRIVATE kiln::torch)

find_path(ONNXRUNTIME_HEADERS onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ONNXRUNTIME onnxruntime)
if(ONNXRUNTIME_HEADERS AND ONNXRUNTIME)
  add_executable(once_onnxruntime once_onnxruntime.cpp)
  target_include_directories(once_onnxruntime PRIVATE ${ONNXRUNTIME_HEADERS})
  target_link_libraries(once_onnxruntime PRIVATE kiln::runtime ${ONNXRUNTIME})
  # It may bring a newer libstdc++ than the compiler's, which is found when it runs.
  target_link_options(once_onnxruntime PRIVATE LINKER:--allow-shlib-undefined)
endif()
