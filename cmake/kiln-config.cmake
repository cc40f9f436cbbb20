# kiln::runtime runs packages. kiln::torch adds the libtorch host, and exists if libtorch is found:
# through find_package(Torch), beside Kiln's wheel, or in CMAKE_PREFIX_PATH.
get_filename_component(_kiln_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

if(NOT TARGET kiln::runtime)
  add_library(kiln::runtime SHARED IMPORTED)
  set_target_properties(kiln::runtime PROPERTIES
    IMPORTED_LOCATION "${_kiln_prefix}/lib/libkiln_runtime.so"
    INTERFACE_INCLUDE_DIRECTORIES "${_kiln_prefix}/include")
endif()

find_library(KILN_TORCH_CPU_LIBRARY torch_cpu HINTS "${TORCH_INSTALL_PREFIX}/lib" "${_kiln_prefix}/../torch/lib")
if(TARGET kiln::torch OR NOT KILN_TORCH_CPU_LIBRARY OR NOT CMAKE_CXX_COMPILER_LOADED)
  return()
endif()

get_filename_component(_kiln_torch_libraries "${KILN_TORCH_CPU_LIBRARY}" DIRECTORY)
get_filename_component(_kiln_torch "${_kiln_torch_libraries}" DIRECTORY)
add_library(kiln_torch STATIC EXCLUDE_FROM_ALL "${_kiln_prefix}/share/kiln/torch_host.cc")
add_library(kiln::torch ALIAS kiln_torch)
set_target_properties(kiln_torch PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_features(kiln_torch PUBLIC cxx_std_20)
target_include_directories(kiln_torch SYSTEM PUBLIC "${_kiln_torch}/include")
target_link_libraries(kiln_torch PUBLIC
  kiln::runtime "${KILN_TORCH_CPU_LIBRARY}" "${_kiln_torch_libraries}/libc10.so")

# A CUDA wheel of PyTorch has the headers beside it.
find_path(KILN_CUDA_HEADERS cuda_runtime.h
  HINTS "$ENV{CUDA_HOME}/include" /usr/local/cuda/include "${_kiln_torch}/../nvidia/cu13/include")
if(KILN_CUDA_HEADERS AND EXISTS "${_kiln_torch_libraries}/libtorch_cuda.so")
  option(KILN_TORCH_CUDA "Let the libtorch host run ops on GPUs" ON)
endif()
if(KILN_TORCH_CUDA)
  target_compile_definitions(kiln_torch PRIVATE KILN_TORCH_HAS_CUDA)
  target_include_directories(kiln_torch SYSTEM PRIVATE "${KILN_CUDA_HEADERS}")
  # Nothing names a symbol of torch_cuda, which registers its kernels when it is loaded.
  target_link_libraries(kiln_torch PUBLIC "${_kiln_torch_libraries}/libc10_cuda.so"
    -Wl,--push-state,--no-as-needed "${_kiln_torch_libraries}/libtorch_cuda.so" -Wl,--pop-state)
endif()
