// cuDNN's graph interface, as far as attention uses it. Every graph has one engine, which needs
// no workspace. So torch alone decides what cuDNN is given, and the real one may refuse more.

#include <cudnn_graph.h>

#include <cstring>

#include "streams.h"

using namespace null_gpu;

struct cudnnContext {
  cudaStream_t stream = nullptr;
};

extern "C" {

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = new cudnnContext;
  return refuse_if_unsafe() ? CUDNN_STATUS_INTERNAL_ERROR : CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  *stream = handle->stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* descriptor) {
  make_handle(descriptor);
  if (type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) write_line(Fields("create", "cuDNN plan"));
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t requested,
                                       int64_t* count, void* values) {
  bool is_number = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_INT32;
  if (count) *count = is_number || name == CUDNN_ATTR_ENGINEHEUR_RESULTS || requested == 1;
  if (values && is_number) memset(values, 0, type == CUDNN_TYPE_INT64 ? 8 : 4);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t,
                                  cudnnBackendDescriptor_t) {
  bool has_failed = launch_for_operator(handle->stream, "cudnn", "cudnnBackendExecute");
  return has_failed ? CUDNN_STATUS_EXECUTION_FAILED : CUDNN_STATUS_SUCCESS;
}

}  // extern "C"
