#include "log.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

namespace null_gpu {

std::atomic<bool> is_logging;
void (*describe_operator)(Fields&);

namespace {

int file = -1;

[[noreturn]] void give_up(const char* subject, const char* cause) {
  fprintf(stderr, "null GPU: %s: %s\n", subject, cause);
  abort();
}

// The observer links with torch, which is not loaded yet when this library is.
void observe_operators(bool is_on) {
  void* observer = dlopen("libobserver.so", RTLD_NOW);
  if (!observer) give_up("libobserver.so", dlerror());
  reinterpret_cast<void (*)(bool)>(dlsym(observer, "null_gpu_observe"))(is_on);
}

}  // namespace

// One unbuffered write: threads cannot mix their lines, and a rank that is killed loses none.
void write_line(Fields fields) {
  if (!is_logging) return;
  std::string line = fields.number("thread", gettid()).json() + '\n';
  if (write(file, line.data(), line.size()) < 0 && is_logging) give_up("log", "cannot write");
}

std::string hex(const void* data, size_t bytes) {
  std::string digits;
  for (unsigned char each : std::string_view(static_cast<const char*>(data), bytes)) {
    digits += "0123456789abcdef"[each >> 4];
    digits += "0123456789abcdef"[each & 15];
  }
  return digits;
}

long setting(const char* name, long fallback) {
  const char* value = getenv(name);
  return value ? atol(value) : fallback;
}

// A null path stops the log. The descriptor stays, since another thread may be about to write.
extern "C" void null_gpu_log_to(const char* path) {
  if (path) {
    int opened = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC, 0644);
    if (opened < 0) give_up(path, "cannot open");
    if (file < 0) file = dup(opened);
    dup3(opened, file, O_CLOEXEC);
    close(opened);
  }
  observe_operators(path);
  is_logging = path;
}

extern "C" void null_gpu_mark(const char* name) { write_line(Fields("mark", name)); }

void start_log_if_asked() {
  static std::atomic<bool> has_looked;
  if (has_looked || has_looked.exchange(true)) return;
  if (const char* prefix = getenv("NULL_GPU_LOG")) {
    null_gpu_log_to((prefix + ('.' + std::to_string(getpid()))).c_str());
  }
}

}  // namespace null_gpu
