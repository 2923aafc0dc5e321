// NCCL. No rank hears from another: tests/null_gpu/messages.py matches their logs afterwards.

// nccl.h includes these for nothing, and they need headers that torch does not install.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>
#include <unistd.h>

#include <cstring>

#include "streams.h"

using namespace null_gpu;

struct ncclComm {
  size_t id;
  int size, rank;
};

namespace {

// The calls between the outermost ncclGroupStart and its end share a number.
std::atomic<size_t> last_group;
thread_local size_t group, depth;

struct Type {
  const char* name;
  size_t bytes;
};

// In the order of ncclDataType_t.
constexpr Type kTypes[] = {{"int8", 1},    {"uint8", 1},    {"int32", 4},   {"uint32", 4},
                           {"int64", 8},   {"uint64", 8},   {"float16", 2}, {"float32", 4},
                           {"float64", 8}, {"bfloat16", 2}, {"e4m3", 1},    {"e5m2", 1}};

// A buffer of `parts` times the call's count. One of no parts is not used on this rank.
struct Side {
  const void* address = nullptr;
  int parts = 0;
};

struct Message {
  const char* name;
  Side sent, received;
  size_t count;
  ncclDataType_t type;
  int reduction = -1;
  // The other end, or the root.
  int peer = -1;
};

Fields describe(const char* name, ncclComm_t comm) {
  Fields fields("nccl", name);
  fields.number("communicator", comm->id).number("size", comm->size).number("rank", comm->rank);
  return fields.number("group", depth ? group : ++last_group);
}

ncclResult_t post(const Message& message, ncclComm_t comm, cudaStream_t stream) {
  for (Side side : {message.sent, message.received}) {
    if (side.parts && message.count && !is_on_device(side.address)) return ncclInvalidArgument;
  }
  if (message.peer >= comm->size) return ncclInvalidArgument;
  cudaError_t error = launch(stream, [&] {
    Fields arguments;
    size_t bytes = message.count * kTypes[message.type].bytes;
    auto [sent, received] = std::pair(message.sent, message.received);
    if (sent.parts) arguments.object("sent", buffer(sent.address, sent.parts * bytes, false));
    if (received.parts) {
      arguments.object("received", buffer(received.address, received.parts * bytes, true));
    }
    arguments.number("count", message.count).text("dtype", kTypes[message.type].name);
    arguments.number("reduction", message.reduction).number("peer", message.peer);
    return describe(message.name, comm).object("arguments", arguments);
  });
  return error ? ncclUnhandledCudaError : ncclSuccess;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* unique) {
  static std::atomic<size_t> made;
  size_t id = size_t(getpid()) << 24 | ++made;
  *unique = {};
  memcpy(unique, &id, sizeof id);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId unique, int rank) {
  if (refuse_if_unsafe()) return ncclUnhandledCudaError;
  *comm = new ncclComm{0, size, rank};
  memcpy(&(*comm)->id, &unique, sizeof(size_t));
  write_line(describe("init", *comm));
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId unique, int rank,
                                    ncclConfig_t*) {
  return ncclCommInitRank(comm, size, unique, rank);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int,
                                      ncclUniqueId* uniques, ncclConfig_t*) {
  return ncclCommInitRank(comm, size, uniques[0], rank);
}

// A rank cannot know the size of its part without hearing from the others.
ncclResult_t ncclCommSplit(ncclComm_t, int, int, ncclComm_t*, ncclConfig_t*) {
  return ncclInvalidUsage;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }
const char* ncclGetLastError(ncclComm_t) { return "The null GPU refused the call."; }

ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  if (!depth++) group = ++last_group;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (!depth) return ncclInvalidUsage;
  --depth;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return post({"all_reduce", {from, 1}, {to, 1}, count, type, op}, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return post({"reduce_scatter", {from, comm->size}, {to, 1}, count, type, op}, comm, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return post({"all_gather", {from, 1}, {to, comm->size}, count, type}, comm, stream);
}

ncclResult_t ncclAlltoAll(const void* from, void* to, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return post({"all_to_all", {from, comm->size}, {to, comm->size}, count, type}, comm, stream);
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return post({"reduce", {from, 1}, {to, comm->rank == root}, count, type, op, root}, comm, stream);
}

ncclResult_t ncclGather(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  int parts = comm->rank == root ? comm->size : 0;
  return post({"gather", {from, 1}, {to, parts}, count, type, -1, root}, comm, stream);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  bool is_root = comm->rank == root, is_written = !is_root || from != to;
  return post({"broadcast", {from, is_root}, {to, is_written}, count, type, -1, root}, comm,
              stream);
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return post({"send", {from, 1}, {}, count, type, -1, peer}, comm, stream);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return post({"recv", {}, {to, 1}, count, type, -1, peer}, comm, stream);
}

}  // extern "C"
