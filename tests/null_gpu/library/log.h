// The log: one JSON object a line. tests/null_gpu/log.py reads it.
#pragma once

#include <atomic>
#include <cstddef>
#include <string>
#include <string_view>
#include <type_traits>

namespace null_gpu {

// The inside of a JSON object.
class Fields {
 public:
  Fields() = default;
  Fields(std::string_view kind, std::string_view name) { text("kind", kind).text("name", name); }

  Fields& raw(std::string_view key, std::string_view json) {
    json_.append(json_.empty() ? "\"" : ",\"").append(key).append("\":").append(json);
    return *this;
  }
  Fields& text(std::string_view key, std::string_view value) {
    std::string quoted = "\"";
    for (char each : value) quoted += each == '"' || each == '\\' || each < ' ' ? '?' : each;
    return raw(key, quoted + '"');
  }
  template <class T>
  Fields& number(std::string_view key, T value) {
    if constexpr (std::is_pointer_v<T>) {
      return raw(key, std::to_string(reinterpret_cast<size_t>(value)));
    } else {
      return raw(key, std::to_string(value));
    }
  }
  Fields& object(std::string_view key, const Fields& value) { return raw(key, value.json()); }
  std::string json() const { return '{' + json_ + '}'; }

 private:
  std::string json_;
};

inline Fields buffer(const void* address, size_t bytes, bool is_written) {
  return Fields().number("address", address).number("bytes", bytes).number("writes", is_written);
}

extern std::atomic<bool> is_logging;

void write_line(Fields fields);
void start_log_if_asked();
std::string hex(const void* data, size_t bytes);
long setting(const char* name, long fallback);

// Set by observer.cpp: adds the operator that this thread is in, and its arguments.
extern void (*describe_operator)(Fields&);
void log_allocation(void* stream, const void* address, size_t bytes);

}  // namespace null_gpu
