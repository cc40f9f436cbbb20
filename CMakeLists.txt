cmake_minimum_required(VERSION 3.26)
project(kiln VERSION 0.1.0 LANGUAGES C CXX)

set(oldest_GNU 11)
set(oldest_Clang 16)
if(DEFINED oldest_${CMAKE_CXX_COMPILER_ID}
   AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS oldest_${CMAKE_CXX_COMPILER_ID})
  message(FATAL_ERROR
          "Building Kiln needs g++ ${oldest_GNU} or clang++ ${oldest_Clang} or newer, and "
          "${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}. Set CXX to choose another.")
endif()

option(KILN_TESTS "Build the C++ tests" OFF)
option(KILN_SANITIZE "Build with ASan and UBSan" OFF)
option(KILN_PYTHON "Build the Python extension" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(KILN_WARNINGS -Wall -Wextra -Wno-missing-field-initializers
    $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict -Wno-maybe-uninitialized>)

if(KILN_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
endif()

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE}")
endif()
find_package(Threads REQUIRED)

# The runtime needs nothing of the compiler.
file(GLOB core_sources CONFIGURE_DEPENDS
     src/base/*.cpp src/sym/*.cpp src/runtime/*.cpp src/package/*.cpp src/standalone/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "c_api.cpp$")
add_library(kiln_core STATIC ${core_sources})
target_include_directories(kiln_core PUBLIC src include)
target_compile_options(kiln_core PUBLIC ${KILN_WARNINGS})
target_link_libraries(kiln_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

add_library(kiln_runtime SHARED src/standalone/c_api.cpp)
target_link_libraries(kiln_runtime PRIVATE kiln_core)
target_link_options(kiln_runtime PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map")

# In a wheel, these go inside the Python package.
set(prefix "$<$<BOOL:${SKBUILD}>:kiln/>")
install(TARGETS kiln_runtime LIBRARY DESTINATION ${prefix}lib)
install(DIRECTORY include/kiln DESTINATION ${prefix}include)
install(FILES src/libtorch/torch_host.cc DESTINATION ${prefix}share/kiln)
install(FILES cmake/kiln-config.cmake DESTINATION ${prefix}lib/cmake/kiln)

file(GLOB preludes CONFIGURE_DEPENDS src/*/prelude/* src/targets/*/prelude/*)
add_custom_command(
  OUTPUT preludes.cpp
  COMMAND "${CMAKE_COMMAND}" "-DINPUTS=${preludes}" -DOUTPUT=preludes.cpp
          -P "${PROJECT_SOURCE_DIR}/cmake/embed.cmake"
  DEPENDS ${preludes} cmake/embed.cmake
  VERBATIM)

file(GLOB_RECURSE all_sources CONFIGURE_DEPENDS src/*)
add_custom_command(
  OUTPUT build_id.cpp
  COMMAND "${CMAKE_COMMAND}" "-DSOURCES=${PROJECT_SOURCE_DIR}/src" -DOUTPUT=build_id.cpp
          -P "${PROJECT_SOURCE_DIR}/cmake/build_id.cmake"
  DEPENDS ${all_sources} cmake/build_id.cmake
  VERBATIM)

file(GLOB_RECURSE compiler_sources CONFIGURE_DEPENDS
     src/ir/*.cpp src/aten/*.cpp src/passes/*.cpp src/select/*.cpp src/loop/*.cpp
     src/targets/*.cpp src/plan/*.cpp src/compile/*.cpp src/capture/*.cpp)
add_library(kiln_compiler STATIC ${compiler_sources} preludes.cpp build_id.cpp)
target_link_libraries(kiln_compiler PUBLIC kiln_core)

if(KILN_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
               OPTIONAL_COMPONENTS Development.SABIModule)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB_RECURSE python_sources CONFIGURE_DEPENDS src/python/*.cpp)
  nanobind_add_module(_native STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE ${python_sources})
  target_link_libraries(_native PRIVATE kiln_compiler)
  install(TARGETS _native LIBRARY DESTINATION kiln)
endif()

if(KILN_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
