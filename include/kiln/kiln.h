/* Runs .kiln packages. A package holds native code, so trust it as you would a library.
 *
 * A function that can fail returns null or an error, which the caller frees. Nothing throws or
 * aborts.
 */
#ifndef KILN_KILN_H_
#define KILN_KILN_H_

#include <stddef.h>
#include <stdint.h>

#include "kiln/dlpack.h"

#define KILN_API __attribute__((visibility("default")))

/* It grows with each addition. Nothing is taken away, and no struct changes its layout. */
#define KILN_API_VERSION 3

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using, performance-enum-size): this is C */

typedef struct KilnError KilnError;
/* The program and the weights. Any number of threads may share one. */
typedef struct KilnModel KilnModel;
/* A model with mutable buffers of its own. Its calls take turns; those of others run at once. */
typedef struct KilnInstance KilnInstance;

/* Of the library that is loaded, which serves any program built with this version or an older. */
KILN_API int kiln_api_version(void);

KILN_API const char* kiln_error_message(const KilnError* error);
KILN_API void kiln_error_free(KilnError* error);

/* An input or an output. It lives as long as the model. */
typedef struct {
  const char* name;
  const char* description; /* such as "float32[s0, 6] on cpu, with s0 from 1 to 1024" */
  DLDataType dtype;
  DLDevice device;
  int32_t rank; /* an output has fewer dimensions in a call where the model squeezes some */
  const int64_t* least_sizes;
  const int64_t* most_sizes; /* INT64_MAX for no limit */
} KilnPort;

/* An argument or a result of an op that a host runs. */
typedef enum {
  KILN_NONE,
  KILN_BOOL,   /* integer */
  KILN_INT,    /* integer */
  KILN_FLOAT,  /* real */
  KILN_STRING, /* text */
  KILN_LIST,   /* items, of which there are `integer` */
  KILN_TENSOR, /* tensor, which the receiver takes over */
  KILN_DTYPE,  /* this and the rest: text, by PyTorch's name without "torch." */
  KILN_DEVICE,
  KILN_LAYOUT,
  KILN_MEMORY_FORMAT
} KilnValueKind;

typedef struct KilnValue {
  KilnValueKind kind;
  int64_t integer;
  double real;
  const char* text;
  const struct KilnValue* items;
  DLManagedTensor* tensor;
} KilnValue;

/* Runs the ops that are not Kiln's own. kiln/torch.hpp has one over libtorch. */
typedef struct {
  size_t bytes; /* sizeof(KilnHost), so that later releases can add to it */
  /* Null if there is no such op. `op` is such as "aten.sort.default". With `writes_out`, it will be
   * given its result as a last argument. */
  const void* (*find)(const char* op, int writes_out);
  /* Passes each result to `give`, with lists flattened. Returns null or a message, which must last
   * until this thread's next call. */
  const char* (*call)(const void* op, const KilnValue* arguments, size_t count, DLDevice device,
                      void* stream, void (*give)(void* receiver, const KilnValue* result),
                      void* receiver);
  /* Of its OpenMP runtime, which Kiln's kernels then share. */
  int (*thread_count)(void);
  /* For CUDA graphs; all three may be null. From a begin that returns nonzero until the end, ops
   * on `stream` allocate from `*memory`, which nothing else uses until it is freed. The first
   * begin finds `*memory` null, and makes it. */
  int (*begin_capture)(void** memory, DLDevice device, void* stream);
  void (*end_capture)(void* memory);
  void (*free_graph_memory)(void* memory);
} KilnHost;

/* `host` may be null if the package needs none, and must outlive the model. */
KILN_API KilnError* kiln_model_load(const char* path, const KilnHost* host, KilnModel** model);
/* The same, with all that was exported on a GPU moved to the one that has this index. */
KILN_API KilnError* kiln_model_load_on_gpu(const char* path, const KilnHost* host, int cuda_index,
                                           KilnModel** model);
/* Its instances and their results stay usable. */
KILN_API void kiln_model_free(KilnModel* model);
/* These two copy new weights, named as in the module's state_dict, for all of its instances. Calls
 * that are under way finish with the old ones. A name that is unknown or missing, or another dtype
 * or shape, is an error that changes nothing. A mutable buffer may be left out; otherwise it takes
 * the new value at a reset. Tensors on a GPU must be complete. `path` is a safetensors file. */
KILN_API KilnError* kiln_model_set_weights(KilnModel* model, const char* const* names,
                                           const DLTensor* tensors, size_t count);
KILN_API KilnError* kiln_model_load_weights(KilnModel* model, const char* path);
KILN_API size_t kiln_model_input_count(const KilnModel* model);
KILN_API size_t kiln_model_output_count(const KilnModel* model);
/* Null for a position that is out of range. */
KILN_API const KilnPort* kiln_model_input(const KilnModel* model, size_t position);
KILN_API const KilnPort* kiln_model_output(const KilnModel* model, size_t position);

KILN_API KilnError* kiln_instance_create(const KilnModel* model, KilnInstance** instance);
KILN_API void kiln_instance_free(KilnInstance* instance);
/* Gives its mutable buffers their first values. */
KILN_API KilnError* kiln_instance_reset(KilnInstance* instance, void* stream);
/* Inputs may have any strides that are not negative. Each output is the caller's, to be freed by
 * its deleter; after an error all are null. GPU work is enqueued on `stream`, a CUstream or null,
 * which must outlive the outputs. */
KILN_API KilnError* kiln_instance_run(KilnInstance* instance, const DLTensor* inputs,
                                      size_t input_count, DLManagedTensor** outputs,
                                      size_t output_count, void* stream);

/* A copy on `device`, with the same strides, for programs that do not use CUDA themselves. It waits
 * for `stream`. */
KILN_API KilnError* kiln_tensor_copy(const DLTensor* tensor, DLDevice device, void* stream,
                                     DLManagedTensor** copy);

/* NOLINTEND(modernize-use-using, performance-enum-size) */

#ifdef __cplusplus
}
#endif

#endif
