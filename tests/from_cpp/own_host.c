/* Runs a package on four ones, with a host that has one op: shift(Tensor x, float by, int[] more).
 */
#include <kiln/kiln.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
  DLManagedTensor managed;
  int64_t size;
  float values[];
} Row;

static void free_row(DLManagedTensor* tensor) { free(tensor->manager_ctx); }

static const void* find(const char* op, int writes_out) {
  return strcmp(op, "from_cpp.shift.default") == 0 && !writes_out ? "shift" : NULL;
}

static const char* call(const void* op, const KilnValue* arguments, size_t count, DLDevice device,
                        void* stream, void (*give)(void*, const KilnValue*), void* receiver) {
  DLManagedTensor* given = arguments[0].tensor;
  const DLTensor x = given->dl_tensor;
  Row* row = malloc(sizeof(Row) + x.shape[0] * sizeof(float));
  if (row != NULL) {
    const double by = arguments[1].real + (double)arguments[2].items[1].integer;
    row->size = x.shape[0];
    for (int64_t k = 0; k < row->size; ++k)
      row->values[k] = (float)(((const float*)x.data)[k * x.strides[0]] + by);
    row->managed =
        (DLManagedTensor){{row->values, x.device, 1, x.dtype, &row->size}, row, free_row};
    give(receiver, &(KilnValue){.kind = KILN_TENSOR, .tensor = &row->managed});
  }
  given->deleter(given);
  return row != NULL ? NULL : "out of memory";
}

static int thread_count(void) { return 1; }

static void check(KilnError* error) {
  if (error == NULL) return;
  fprintf(stderr, "%s\n", kiln_error_message(error));
  exit(1);
}

int main(int argc, char** argv) {
  static const KilnHost host = {sizeof(KilnHost), find, call, thread_count};
  float ones[] = {1, 1, 1, 1};
  int64_t size = 4;
  const DLTensor input = {ones, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &size};
  KilnModel* model = NULL;
  KilnInstance* instance = NULL;
  DLManagedTensor* output = NULL;
  if (argc != 2 || kiln_api_version() < KILN_API_VERSION) return 2;
  check(kiln_model_load(argv[1], &host, &model));
  check(kiln_instance_create(model, &instance));
  check(kiln_instance_run(instance, &input, 1, &output, 1, NULL));
  printf("%f\n", ((const float*)output->dl_tensor.data)[3]);
  output->deleter(output);
  kiln_instance_free(instance);
  kiln_model_free(model);
  return 0;
}
