// cuBLAS and cuBLASLt. The log has the operator's arguments: its matrices, alpha and beta.

#include <cstring>

#include "streams.h"

using namespace null_gpu;

namespace {

constexpr int kSuccess = 0, kNotInitialized = 1, kExecutionFailed = 13;

struct Handle {
  cudaStream_t stream = nullptr;
};

int product(cudaStream_t stream, const char* name) {
  return launch_for_operator(stream, "gemm", name) ? kExecutionFailed : kSuccess;
}

}  // namespace

extern "C" {

// The real one allocates, so a thread's first product cannot be captured.
int cublasCreate_v2(Handle** handle) {
  *handle = new Handle;
  return refuse_if_unsafe() ? kNotInitialized : kSuccess;
}

int cublasLtCreate(Handle** handle) { return cublasCreate_v2(handle); }

int cublasSetStream_v2(Handle* handle, cudaStream_t stream) {
  handle->stream = stream;
  return kSuccess;
}

#define PRODUCT(name) \
  int name(Handle* handle) { return product(handle->stream, #name); }

PRODUCT(cublasGemmEx)
PRODUCT(cublasGemmStridedBatchedEx)
PRODUCT(cublasSgemmEx)
PRODUCT(cublasSgemm_v2)
PRODUCT(cublasDgemm_v2)
PRODUCT(cublasSgemmStridedBatched)
PRODUCT(cublasDgemmStridedBatched)
PRODUCT(cublasSgemv_v2)
PRODUCT(cublasDgemv_v2)
PRODUCT(cublasSdot_v2)
PRODUCT(cublasDdot_v2)
PRODUCT(cublasDotEx)

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int,
                                   void* result, int* count) {
  constexpr size_t kResultBytes = 96;
  memset(result, 0, kResultBytes);
  *count = 1;
  return kSuccess;
}

int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   void*, void*, void*, size_t, cudaStream_t stream) {
  return product(stream, "cublasLtMatmul");
}

}  // extern "C"
