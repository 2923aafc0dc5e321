// The cards, as the runtime and the driver describe them, and their errors.

#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <utility>

#include "streams.h"

using namespace null_gpu;

namespace {

struct Card {
  int sm;
  const char* name;
  int gib, multiprocessors, threads, shared_kib, l2_mib, bus_bits, memory_mhz;
};

constexpr Card kCards[] = {
    {70, "Tesla V100-SXM2-32GB", 31, 80, 2048, 96, 6, 4096, 877},
    {75, "Tesla T4", 15, 40, 1024, 64, 4, 256, 5001},
    {80, "NVIDIA A100-SXM4-80GB", 79, 108, 2048, 163, 40, 5120, 1593},
    {86, "NVIDIA A10", 22, 72, 1536, 99, 6, 384, 6251},
    {89, "NVIDIA L40S", 44, 142, 1536, 99, 96, 384, 9001},
    {90, "NVIDIA H100 80GB HBM3", 79, 132, 2048, 227, 50, 5120, 2619},
    {100, "NVIDIA B200", 178, 148, 2048, 227, 126, 7680, 3996},
    {120, "NVIDIA GeForce RTX 5090", 31, 170, 1536, 99, 96, 512, 14001},
};

// Settings are read on first use, so that a forked process can choose its own.
const Card& card() {
  static const Card chosen = [] {
    for (const Card& each : kCards) {
      if (each.sm == setting("NULL_GPU_SM", 90)) return each;
    }
    fprintf(stderr, "null GPU: no card has this NULL_GPU_SM. See kCards in device.cpp.\n");
    exit(1);
  }();
  return chosen;
}

int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
      return 1024;
    case cudaDevAttrMaxGridDimX:
      return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ:
      return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return 48 << 10;
    case cudaDevAttrWarpSize:
      return 32;
    case cudaDevAttrMaxRegistersPerBlock:
      return 65536;
    case cudaDevAttrClockRate:
      return 1'700'000;
    case cudaDevAttrMemoryClockRate:
      return card().memory_mhz * 1000;
    case cudaDevAttrGlobalMemoryBusWidth:
      return card().bus_bits;
    case cudaDevAttrL2CacheSize:
      return card().l2_mib << 20;
    case cudaDevAttrMultiProcessorCount:
      return card().multiprocessors;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return card().threads;
    case cudaDevAttrComputeCapabilityMajor:
      return card().sm / 10;
    case cudaDevAttrComputeCapabilityMinor:
      return card().sm % 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return (card().shared_kib + (card().sm >= 80)) << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return card().shared_kib << 10;
    default:
      return 0;
  }
}

constexpr std::pair<cudaError_t, const char*> kErrors[] = {
    {cudaErrorInvalidValue, "invalid argument"},
    {cudaErrorMemoryAllocation, "out of memory"},
    {cudaErrorInvalidConfiguration, "invalid configuration argument"},
    {cudaErrorInvalidDevice, "invalid device ordinal"},
    {cudaErrorInvalidResourceHandle, "invalid resource handle"},
    {cudaErrorIllegalState, "the operation cannot be performed in the present state"},
    {cudaErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing"},
    {cudaErrorStreamCaptureInvalidated, "operation failed due to a previous error during capture"},
    {cudaErrorStreamCaptureMerge,
     "operation would result in a merge of separate capture sequences"},
    {cudaErrorStreamCaptureUnmatched, "capture was not ended in the same stream as it began"},
    {cudaErrorStreamCaptureUnjoined, "capturing stream has unjoined work"},
    {cudaErrorStreamCaptureIsolation, "dependency created on uncaptured work in another stream"},
    {cudaErrorStreamCaptureImplicit,
     "operation would make the legacy stream depend on a capturing blocking stream"},
    {cudaErrorCapturedEvent,
     "operation not permitted on an event last recorded in a capturing stream"},
    {cudaErrorStreamCaptureWrongThread,
     "attempt to terminate a thread-local capture sequence from another thread"},
};

thread_local int device;
thread_local cudaError_t last_error;

CUresult not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

cudaError_t null_gpu::fail(cudaError_t error) { return last_error = error; }
int null_gpu::current_device() { return device; }
size_t null_gpu::card_bytes() { return setting("NULL_GPU_GIB", card().gib) << 30; }

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorString(cudaError_t error) {
  for (auto [code, text] : kErrors) {
    if (code == error) return text;
  }
  return "the null GPU does not stand in for this call";
}

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(static_cast<cudaError_t>(error));
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = setting("NULL_GPU_COUNT", 8);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* index) {
  start_log_if_asked();
  *index = device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  if (index >= setting("NULL_GPU_COUNT", 8)) return fail(cudaErrorInvalidDevice);
  device = index;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = attribute(which);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index) {
  cudaDeviceProp& p = *properties = {};
  strcpy(p.name, card().name);
  p.uuid.bytes[0] = p.pciBusID = index;
  p.major = card().sm / 10;
  p.minor = card().sm % 10;
  p.totalGlobalMem = card_bytes();
  p.multiProcessorCount = card().multiprocessors;
  p.warpSize = p.maxBlocksPerMultiProcessor = 32;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
  p.maxThreadsDim[2] = 64;
  for (int axis : {0, 1, 2}) p.maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  p.maxThreadsPerMultiProcessor = card().threads;
  p.sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p.sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p.sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p.regsPerBlock = p.regsPerMultiprocessor = 65536;
  p.l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  p.memoryBusWidth = card().bus_bits;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int index) {
  snprintf(id, size, "0000:%02x:00.0", index);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

// Torch looks up many entry points at once, and calls few of them.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(not_supported);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuDeviceGetCount(int* count) { return CUresult(cudaGetDeviceCount(count)); }
CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }
CUresult cuCtxGetDevice(CUdevice* index) { return CUresult(cudaGetDevice(index)); }

CUresult cuDeviceGet(CUdevice* handle, int index) {
  *handle = index;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(device + 1L);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice index, unsigned*, int* is_active) {
  *is_active = index == device;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value = attribute(which);
  return CUDA_SUCCESS;
}

}  // extern "C"
