// Device memory is a range of addresses that nothing is mapped at, so a host access segfaults.

#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

#include "streams.h"

using namespace null_gpu;

namespace {

constexpr size_t kDeviceStart = 1UL << 45, kDeviceBytes = 1UL << 44, kPage = 2 << 20;
// The log quotes a copy from the host up to this size.
constexpr size_t kMostQuoted = 4096;

struct Block {
  size_t bytes;
  int device;
};

// These are never destroyed, since threads go on calling CUDA while the process exits.
auto& mutex = *new std::mutex;
auto& blocks = *new std::map<const char*, Block>;
auto& used_bytes = *new std::map<int, size_t>;
size_t next_address = kDeviceStart;

void remember(void* address, size_t bytes) {
  std::lock_guard lock(mutex);
  blocks[static_cast<char*>(address)] = {bytes, current_device()};
}

Block forget(void* address) {
  std::lock_guard lock(mutex);
  auto node = blocks.extract(static_cast<char*>(address));
  return node ? node.mapped() : Block{};
}

// The block that holds the address, or one of no bytes.
Block block_at(const void* pointer) {
  std::lock_guard lock(mutex);
  auto address = static_cast<const char*>(pointer);
  auto after = blocks.upper_bound(address);
  if (after == blocks.begin()) return {};
  auto [start, block] = *std::prev(after);
  return address < start + block.bytes ? block : Block{};
}

std::string place(const void* address) {
  return is_on_device(address) ? "device" : is_pinned(address) ? "pinned" : "pageable";
}

}  // namespace

bool null_gpu::is_on_device(const void* address) {
  return reinterpret_cast<size_t>(address) - kDeviceStart < kDeviceBytes;
}

bool null_gpu::is_pinned(const void* address) {
  return !is_on_device(address) && block_at(address).bytes;
}

extern "C" {

cudaError_t cudaMalloc(void** address, size_t bytes) {
  if (auto error = refuse_if_unsafe()) return error;
  {
    std::lock_guard lock(mutex);
    size_t& used = used_bytes[current_device()];
    if (used + bytes > card_bytes()) return fail(cudaErrorMemoryAllocation);
    used += bytes;
    *address = reinterpret_cast<void*>(next_address);
    next_address += (bytes / kPage + 1) * kPage;
  }
  remember(*address, bytes);
  write_line(Fields("malloc", "device").number("bytes", bytes));
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  if (!address) return cudaSuccess;
  if (auto error = refuse_if_unsafe()) return error;
  Block block = forget(address);
  write_line(Fields("sync", "free"));
  std::lock_guard lock(mutex);
  used_bytes[block.device] -= block.bytes;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  std::lock_guard lock(mutex);
  *total = card_bytes();
  *free = *total - used_bytes[current_device()];
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned) {
  if (auto error = refuse_if_unsafe()) return error;
  remember(address, bytes);
  write_line(Fields("malloc", "pinned").number("bytes", bytes));
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  return forget(address).bytes ? cudaSuccess : fail(cudaErrorInvalidValue);
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  if (auto error = refuse_if_unsafe()) return error;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (*address == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  return cudaHostRegister(*address, bytes, 0);
}

cudaError_t cudaFreeHost(void* address) {
  if (auto error = refuse_if_unsafe()) return error;
  munmap(address, forget(address).bytes);
  write_line(Fields("sync", "free"));
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  if (Block block = block_at(address); block.bytes) {
    attributes->type = is_on_device(address) ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
    attributes->device = block.device;
    attributes->devicePointer = const_cast<void*>(address);
  }
  return cudaSuccess;
}

// Triton asks for the device's pointer to each tensor.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr pointer) {
  if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  *static_cast<CUdeviceptr*>(value) = pointer;
  auto address = reinterpret_cast<void*>(pointer);
  return is_on_device(address) || is_pinned(address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  if (captures_under_way && (place(to) == "pageable" || place(from) == "pageable")) {
    if (auto error = refuse_if_capturing(stream)) return error;
  }
  Work work;
  if (!is_on_device(to)) work.effect = [=] { memset(to, 0, bytes); };
  if (is_logging) {
    Fields arguments;
    arguments.object("to", buffer(to, bytes, true)).object("from", buffer(from, bytes, false));
    work.fields = Fields("copy", place(from) + " to " + place(to)).object("arguments", arguments);
    if (!is_on_device(from) && bytes <= kMostQuoted) {
      work.source = {static_cast<const char*>(from), bytes};
    }
  }
  return submit(stream, std::move(work));
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  if (auto error = cudaMemcpyAsync(to, from, bytes, kind, nullptr)) return error;
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return launch(stream, [&] {
    Fields arguments = Fields().object("to", buffer(to, bytes, true)).number("value", value);
    return Fields("memset", "").object("arguments", arguments);
  });
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return cudaMemsetAsync(to, value, bytes, nullptr);
}

}  // extern "C"
