// Does what examples/cpp/run_alone.cpp does, with an ONNX file.
#include <onnxruntime_cxx_api.h>

#include <deque>
#include <thread>

#include "typed_files.h"

int main(int argc, char** argv) {
  Ort::Env environment;
  environment.DisableTelemetryEvents();
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(std::thread::hardware_concurrency());
  Ort::Session model(environment, argv[1], options);
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  const std::vector<std::string> names = model.GetInputNames();
  std::deque<RawTensor> files;
  std::vector<const char*> keys;
  std::vector<Ort::Value> inputs;
  for (int k = 3; k < argc; ++k) {
    RawTensor& file = files.emplace_back(read_typed(argv[k]));
    keys.push_back(names.at(k - 3).c_str());
    inputs.push_back(Ort::Value::CreateTensor(
        memory, file.bytes.data(), file.bytes.size(), file.sizes.data(), file.sizes.size(),
        file.dtype.bits == 64 ? ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64
                              : ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT));
  }
  const std::string name = model.GetOutputNames().at(0);
  const char* wanted = name.c_str();
  const auto outputs = model.Run({}, keys.data(), inputs.data(), inputs.size(), &wanted, 1);
  std::ofstream(std::string(argv[2]) + "/output.bin", std::ios::binary)
      .write(outputs[0].GetTensorData<char>(),
             outputs[0].GetTensorTypeAndShapeInfo().GetElementCount() * sizeof(float));
}
