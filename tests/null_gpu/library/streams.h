// What the other files need of streams, capture and memory.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <functional>

#include "log.h"

namespace null_gpu {

// One thing on a stream.
struct Work {
  Fields fields;
  // What the host sees of it, if anything.
  std::function<void()> effect = {};
  // Host memory for the log to quote. It is read when the work runs, so anew by each replay.
  std::string_view source = {};
};

extern std::atomic<int> captures_under_way;

// Sets the thread's last error, as the runtime does.
cudaError_t fail(cudaError_t error);

// Runs the work, or adds it to the capture that the stream is in.
cudaError_t submit(cudaStream_t stream, Work work);

// Like `submit`, but `describe` is called only for a log.
template <class Describe>
cudaError_t launch(cudaStream_t stream, Describe describe) {
  if (is_logging) return submit(stream, {describe()});
  return captures_under_way ? submit(stream, {}) : cudaSuccess;
}

// A launch on behalf of an ATen operator, whose arguments the log gives.
inline cudaError_t launch_for_operator(cudaStream_t stream, const char* kind, const char* name) {
  return launch(stream, [&] {
    Fields fields(kind, name);
    describe_operator(fields);
    return fields;
  });
}

// For the calls that CUDA names potentially unsafe: the capture modes say when they are refused.
cudaError_t refuse_if_unsafe();
cudaError_t refuse_if_capturing(cudaStream_t stream);

bool is_on_device(const void* address);
bool is_pinned(const void* address);
int current_device();
size_t card_bytes();

// A handle that nothing is behind.
template <class Handle>
void make_handle(Handle* handle) {
  static std::atomic<size_t> last;
  *handle = reinterpret_cast<Handle>(last += 16);
}

}  // namespace null_gpu
