// The examples' files of raw elements, for runtimes that are not asked for their inputs' types.
#pragma once

#include <filesystem>

#include "raw_files.h"

// A workload's input on a CPU is int64 or float32, which the file's length tells apart.
inline RawTensor read_typed(const std::string& argument) {
  const size_t colon = argument.rfind(':');
  uintmax_t bytes = std::filesystem::file_size(argument.substr(0, colon));
  std::istringstream sizes(argument.substr(colon + 1));
  for (std::string size; std::getline(sizes, size, 'x');) bytes /= std::stoull(size);
  return {argument, bytes == 8 ? DLDataType{kDLInt, 64, 1} : DLDataType{kDLFloat, 32, 1}};
}
