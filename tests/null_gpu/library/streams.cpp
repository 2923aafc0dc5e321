// Streams, events and graphs.
//
// Work is over as soon as it is issued, so all that is left of them is the rules of capture, from
// "Creating a Graph Using Stream Capture" in CUDA's programming guide. A stream is in a capture if
// it began it, or has waited for an event that was recorded in it. Each such stream has a vector
// clock, and the capture may end only when its first stream has waited for all work of the others.

#include "streams.h"

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

using namespace null_gpu;

using Clock = std::map<cudaStream_t, size_t>;

struct Graph {
  size_t id = 0, nodes = 0;
  cudaStream_t origin = nullptr;
  bool is_logged = false;
  std::vector<std::pair<cudaStream_t, Work>> lines;
  std::vector<std::function<void()>> effects;
};

struct CUgraph_st : std::shared_ptr<Graph> {};
struct CUgraphExec_st : std::shared_ptr<Graph> {};

struct Capture {
  cudaStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  bool is_invalid = false, has_ended = false;
  std::map<cudaStream_t, Clock> clocks;
  CUgraph_st graph{std::make_shared<Graph>()};
};

struct CUstream_st {
  bool is_blocking;
  int priority;
};

struct CUevent_st {
  size_t id;
  bool is_recorded = false;
  std::shared_ptr<Capture> capture = {};
  Clock clock = {};
};

std::atomic<int> null_gpu::captures_under_way;

namespace {

// These are never destroyed, since threads go on calling CUDA while the process exits.
auto& mutex = *new std::recursive_mutex;
auto& captures = *new std::vector<std::shared_ptr<Capture>>;
size_t captures_begun, doomed_capture;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

bool is_legacy(cudaStream_t stream) { return !stream || stream == cudaStreamLegacy; }

std::shared_ptr<Capture> capture_of(cudaStream_t stream) {
  for (auto& capture : captures) {
    if (capture->clocks.count(stream)) return capture;
  }
  return nullptr;
}

cudaError_t invalidate(Capture& capture, cudaError_t error) {
  capture.is_invalid = true;
  return fail(error);
}

// The legacy stream waits for every blocking stream. Those of torch are not blocking.
cudaError_t refuse_if_implicit(cudaStream_t stream) {
  for (auto& capture : captures) {
    if (is_legacy(stream) && capture->graph->origin->is_blocking) {
      return invalidate(*capture, cudaErrorStreamCaptureImplicit);
    }
  }
  return cudaSuccess;
}

void log_work(cudaStream_t stream, const Work& work, size_t graph = 0) {
  if (!is_logging) return;
  Fields fields = work.fields;
  if (!work.source.empty()) fields.text("data", hex(work.source.data(), work.source.size()));
  write_line(fields.number("stream", stream).number("graph", graph));
}

// For what is in the log but is no node of a graph.
void note(cudaStream_t stream, const Fields& fields) {
  std::lock_guard lock(mutex);
  if (auto capture = capture_of(stream)) {
    capture->graph->lines.push_back({stream, {fields}});
  } else {
    log_work(stream, {fields});
  }
}

cudaError_t ask_about(cudaStream_t stream, const char* kind) {
  if (auto error = refuse_if_capturing(stream)) return error;
  if (auto error = refuse_if_unsafe()) return error;
  if (is_logging) write_line(Fields(kind, "stream").number("stream", stream));
  return cudaSuccess;
}

cudaError_t ask_about(cudaEvent_t event, const char* kind) {
  std::lock_guard lock(mutex);
  if (event->capture) return invalidate(*event->capture, cudaErrorCapturedEvent);
  if (auto error = refuse_if_unsafe()) return error;
  if (is_logging) write_line(Fields(kind, "event").number("event", event->id));
  return cudaSuccess;
}

}  // namespace

cudaError_t null_gpu::submit(cudaStream_t stream, Work work) {
  std::lock_guard lock(mutex);
  if (auto error = refuse_if_implicit(stream)) return error;
  auto capture = capture_of(stream);
  if (!capture) {
    log_work(stream, work);
    if (work.effect) work.effect();
    return cudaSuccess;
  }
  Graph& graph = *capture->graph;
  if (graph.id == doomed_capture) return invalidate(*capture, cudaErrorStreamCaptureUnsupported);
  if (capture->is_invalid) return fail(cudaErrorStreamCaptureInvalidated);
  capture->clocks[stream][stream] = ++graph.nodes;
  if (work.effect) graph.effects.push_back(work.effect);
  if (is_logging) graph.lines.emplace_back(stream, std::move(work));
  return cudaSuccess;
}

cudaError_t null_gpu::refuse_if_unsafe() {
  if (!captures_under_way || thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  std::lock_guard lock(mutex);
  for (auto& capture : captures) {
    bool is_refused = capture->thread == std::this_thread::get_id()
                          ? capture->mode != cudaStreamCaptureModeRelaxed
                          : capture->mode == cudaStreamCaptureModeGlobal &&
                                thread_mode == cudaStreamCaptureModeGlobal;
    if (is_refused) return invalidate(*capture, cudaErrorStreamCaptureUnsupported);
  }
  return cudaSuccess;
}

cudaError_t null_gpu::refuse_if_capturing(cudaStream_t stream) {
  std::lock_guard lock(mutex);
  auto capture = capture_of(stream);
  if (capture) return invalidate(*capture, cudaErrorStreamCaptureUnsupported);
  return refuse_if_implicit(stream);
}

void null_gpu::log_allocation(void* stream, const void* address, size_t bytes) {
  Fields arguments = Fields().object("block", buffer(address, bytes, true));
  note(static_cast<cudaStream_t>(stream), Fields("allocate", "").object("arguments", arguments));
}

extern "C" {

// The capture that begins `number` captures from now fails at its first launch. Zero: none does.
void null_gpu_fail_capture(size_t number) { doomed_capture = number ? captures_begun + number : 0; }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  *stream = new CUstream_st{!(flags & cudaStreamNonBlocking), priority};
  write_line(Fields("create", "stream").number("stream", *stream).number("priority", priority));
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = is_legacy(stream) ? 0 : stream->priority;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return ask_about(stream, "sync"); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return ask_about(stream, "query"); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return ask_about(event, "sync"); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return ask_about(event, "query"); }

cudaError_t cudaDeviceSynchronize() {
  std::lock_guard lock(mutex);
  if (!captures.empty()) return invalidate(*captures[0], cudaErrorStreamCaptureUnsupported);
  if (is_logging) write_line(Fields("sync", "device"));
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return submit(stream, {Fields("callback", ""), [=] { function(data); }});
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  static std::atomic<size_t> last_id;
  *event = new CUevent_st{++last_id};
  if (is_logging && !(flags & cudaEventDisableTiming)) write_line(Fields("create", "timing event"));
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  std::lock_guard lock(mutex);
  if (auto error = refuse_if_implicit(stream)) return error;
  auto capture = capture_of(stream);
  if (capture && capture->is_invalid) return fail(cudaErrorStreamCaptureInvalidated);
  event->is_recorded = true;
  event->capture = flags & cudaEventRecordExternal ? nullptr : capture;
  if (capture) event->clock = capture->clocks[stream];
  if (is_logging) note(stream, Fields("record", "").number("event", event->id));
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  std::lock_guard lock(mutex);
  auto ours = capture_of(stream), theirs = event->capture;
  if (theirs) {
    if (theirs->has_ended) return fail(cudaErrorInvalidValue);
    if (is_legacy(stream)) return invalidate(*theirs, cudaErrorStreamCaptureImplicit);
    if (ours && ours != theirs) return invalidate(*ours, cudaErrorStreamCaptureMerge);
    Clock& clock = theirs->clocks[stream];
    for (auto [other, time] : event->clock) clock[other] = std::max(clock[other], time);
  } else if (ours && event->is_recorded && !(flags & cudaEventWaitExternal)) {
    return invalidate(*ours, cudaErrorStreamCaptureIsolation);
  }
  if (is_logging) note(stream, Fields("wait", "").number("event", event->id));
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!start->is_recorded || !end->is_recorded) return fail(cudaErrorInvalidResourceHandle);
  if (start->capture || end->capture) return fail(cudaErrorCapturedEvent);
  *milliseconds = 0.001f;  // Rates divide by it.
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  std::lock_guard lock(mutex);
  if (is_legacy(stream)) return fail(cudaErrorStreamCaptureUnsupported);
  if (capture_of(stream)) return fail(cudaErrorIllegalState);
  if (!captures_begun && !doomed_capture) doomed_capture = setting("NULL_GPU_FAIL_CAPTURE", 0);
  Capture& capture = *captures.emplace_back(std::make_shared<Capture>());
  capture.mode = mode;
  capture.clocks[stream] = {};
  capture.graph->id = ++captures_begun;
  capture.graph->origin = stream;
  capture.graph->is_logged = is_logging;
  ++captures_under_way;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  std::lock_guard lock(mutex);
  *graph = nullptr;
  auto capture = capture_of(stream);
  if (!capture) return fail(cudaErrorIllegalState);
  if (capture->graph->origin != stream)
    return invalidate(*capture, cudaErrorStreamCaptureUnmatched);
  if (capture->mode != cudaStreamCaptureModeRelaxed &&
      capture->thread != std::this_thread::get_id()) {
    return invalidate(*capture, cudaErrorStreamCaptureWrongThread);
  }
  capture->has_ended = true;
  std::erase(captures, capture);
  --captures_under_way;
  if (capture->is_invalid) return fail(cudaErrorStreamCaptureInvalidated);
  for (auto& [other, clock] : capture->clocks) {
    if (clock[other] > capture->clocks[stream][other]) return fail(cudaErrorStreamCaptureUnjoined);
  }
  write_line(Fields("capture", "").number("id", capture->graph->id));
  *graph = new CUgraph_st{capture->graph};
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  *status = cudaStreamCaptureStatusNone;
  if (!captures_under_way) return cudaSuccess;
  std::lock_guard lock(mutex);
  auto capture = capture_of(stream);
  if (!capture) return cudaSuccess;
  *status =
      capture->is_invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  if (id) *id = capture->graph->id;
  if (graph) *graph = &capture->graph;
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  if (nodes) return fail(cudaErrorNotSupported);
  // A graph that only allocates is not called empty, or the log would lose those allocations.
  *count = std::max((*graph)->nodes, (*graph)->lines.size());
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  if (auto error = refuse_if_capturing(stream)) return error;
  const Graph& graph = **executable;
  if (is_logging) {
    log_work(stream, {Fields("replay", graph.is_logged ? "" : "unlogged").number("id", graph.id)});
    for (auto& [own, work] : graph.lines)
      log_work(own == graph.origin ? stream : own, work, graph.id);
  }
  for (auto& effect : graph.effects) effect();
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}

}  // extern "C"
