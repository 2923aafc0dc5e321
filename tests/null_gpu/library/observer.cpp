// Tells the log which ATen operator a launch belongs to, and what the caching allocator hands out.
//
// It uses the hooks of torch's profiler, so it changes nothing that torch does. It is a library of
// its own, which is loaded only when a log starts.

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include <sstream>
#include <vector>

#include "log.h"

using namespace null_gpu;

namespace {

struct Frame {
  std::string name;
  Fields arguments;
  // What the operator has allocated and not yet freed: its results, and its scratch memory.
  std::vector<std::pair<const void*, size_t>> blocks;
};

thread_local std::vector<Frame> frames;

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  text.precision(17);
  (text << ... << parts);
  return text.str();
}

void add_tensor(Fields& arguments, const std::string& name, const at::Tensor& tensor, bool writes) {
  if (!tensor.defined() || !tensor.has_storage() || tensor.is_meta()) return;
  if (tensor.unsafeGetTensorImpl()->is_python_dispatch()) return;  // A fake tensor has no address.
  auto start = static_cast<const char*>(tensor.storage().data());
  if (start) start += tensor.storage_offset() * tensor.itemsize();
  if (tensor.is_cpu() && tensor.dim() == 0 && start) {  // A kernel is passed its value.
    at::RecordFunctionGuard unobserved(false);
    c10::Scalar value = tensor.item();
    arguments.text(name, value.isFloatingPoint() ? join(value.toDouble()) : join(value.toLong()));
    return;
  }
  size_t elements = tensor.numel() > 0;
  for (int64_t axis = 0; elements && axis < tensor.dim(); ++axis) {
    elements += (tensor.size(axis) - 1) * tensor.stride(axis);
  }
  Fields fields = buffer(start, elements * tensor.itemsize(), writes);
  fields.text("dtype", join(tensor.scalar_type())).raw("shape", join(tensor.sizes()));
  arguments.object(name, fields.raw("strides", join(tensor.strides())));
}

void add(Fields& arguments, const std::string& name, const c10::IValue& value, bool writes) {
  if (value.isTensor()) {
    add_tensor(arguments, name, value.toTensor(), writes);
  } else if (value.isList() && !value.isIntList()) {
    size_t index = 0;
    for (auto& each : value.toListRef()) add(arguments, join(name, '.', index++), each, writes);
  } else if (value.isInt()) {
    arguments.number(name, value.toInt());
  } else if (value.isDouble()) {
    arguments.text(name, join(value.toDouble()));
  } else if (value.isBool() || value.isIntList() || value.isString()) {
    arguments.text(name, join(value));
  }
}

void watch_allocator() {
  namespace allocator = c10::cuda::CUDACachingAllocator;
  static std::atomic<bool> is_watching;
  if (is_watching || !allocator::get()->initialized() || is_watching.exchange(true)) return;
  allocator::attachAllocatorTraceTracker([](const auto& entry) {
    using Action = decltype(entry.action_);
    if (!is_logging) return;
    auto address = reinterpret_cast<const void*>(entry.addr_);
    if (entry.action_ == Action::ALLOC) {
      log_allocation(entry.stream_, address, entry.size_);
      if (!frames.empty()) frames.back().blocks.emplace_back(address, entry.size_);
    } else if (entry.action_ == Action::FREE_REQUESTED) {
      for (Frame& frame : frames) {
        std::erase_if(frame.blocks, [&](auto& block) { return block.first == address; });
      }
    }
  });
}

std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& call) {
  watch_allocator();
  Frame frame{call.name(), {}, {}};
  if (auto schema = call.operator_schema()) {
    size_t index = 0;
    for (const c10::IValue& value : call.inputs()) {
      const c10::Argument& formal = schema->arguments().at(index++);
      auto alias = formal.alias_info();
      add(frame.arguments, formal.name(), value, alias && alias->isWrite());
    }
  }
  frames.push_back(std::move(frame));
  return nullptr;
}

void leave(const at::RecordFunction&, at::ObserverContext*) {
  if (frames.empty()) return;
  auto blocks = std::move(frames.back().blocks);
  frames.pop_back();
  if (frames.empty()) return;
  frames.back().blocks.insert(frames.back().blocks.end(), blocks.begin(), blocks.end());
}

void describe(Fields& fields) {
  if (frames.empty()) return;
  Fields arguments = frames.back().arguments;
  size_t index = 0;
  for (auto [address, bytes] : frames.back().blocks) {
    arguments.object(join("new.", index++), buffer(address, bytes, true));
  }
  fields.text("operator", frames.back().name).object("arguments", arguments);
}

}  // namespace

extern "C" void null_gpu_observe(bool is_on) {
  static at::CallbackHandle handle;
  describe_operator = describe;
  if (handle) at::removeCallback(std::exchange(handle, 0));
  if (!is_on) return;
  at::RecordFunctionCallback callback(enter, leave);
  handle = at::addGlobalCallback(callback.needsInputs(true).scopes({at::RecordScope::FUNCTION}));
}
