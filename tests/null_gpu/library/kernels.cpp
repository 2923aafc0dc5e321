// Launches: ATen's through the runtime, and Triton's through the driver.

#include <elf.h>

#include <cstring>
#include <fstream>
#include <unordered_map>
#include <vector>

#include "streams.h"

using namespace null_gpu;

struct CUmod_st {
  std::string cubin;
};

struct CUfunc_st {
  std::string name;
  // Tells the kernel's variants in Triton's cache apart.
  uint32_t checksum;
  std::vector<size_t> parameter_bytes;
};

namespace {

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

thread_local Configuration pushed;

auto& kernel_names() {
  static auto& names = *new std::unordered_map<const void*, const char*>;
  return names;
}

bool fits(dim3 grid, dim3 block) {
  return grid.x && grid.y && grid.z && grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535 &&
         block.x * block.y * block.z <= 1024;
}

Fields describe(const char* kind, std::string_view name, dim3 grid) {
  using std::to_string;
  std::string sizes = to_string(grid.x) + ',' + to_string(grid.y) + ',' + to_string(grid.z);
  return Fields(kind, name).raw("grid", '[' + sizes + ']');
}

template <class T>
T read(std::string_view bytes, size_t offset) {
  T value;
  memcpy(&value, bytes.data() + offset, sizeof value);
  return value;
}

uint32_t adler32(std::string_view bytes) {
  uint32_t low = 1, high = 0;
  for (unsigned char each : bytes) {
    low = (low + each) % 65521;
    high = (high + low) % 65521;
  }
  return high << 16 | low;
}

std::string_view section(std::string_view elf, const std::string& name) {
  auto header = read<Elf64_Ehdr>(elf, 0);
  auto entry = [&](int i) {
    return read<Elf64_Shdr>(elf, header.e_shoff + i * header.e_shentsize);
  };
  const char* names = elf.data() + entry(header.e_shstrndx).sh_offset;
  for (int i = 0; i < header.e_shnum; ++i) {
    if (names + entry(i).sh_name == name) return elf.substr(entry(i).sh_offset, entry(i).sh_size);
  }
  return {};
}

// A kernel's .nv.info section is a list of attributes: a format, a tag, and two bytes that in one
// format are the length of what follows. A parameter has its ordinal 4 bytes into that, and its
// size 8 bytes in.
std::vector<size_t> parameter_bytes(std::string_view info) {
  constexpr uint8_t kWithLength = 4, kParameter = 0x17, kLargeParameter = 0x45;
  std::vector<size_t> sizes;
  for (size_t at = 0; at < info.size(); at += 4) {
    auto format = read<uint8_t>(info, at), tag = read<uint8_t>(info, at + 1);
    if (tag == kParameter || tag == kLargeParameter) {
      size_t ordinal = read<uint16_t>(info, at + 8), word = read<uint32_t>(info, at + 12);
      sizes.resize(std::max(sizes.size(), ordinal + 1));
      sizes[ordinal] = tag == kParameter ? word >> 18 : word & 0xffff;
    }
    if (format == kWithLength) at += read<uint16_t>(info, at + 2);
  }
  return sizes;
}

}  // namespace

extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
  kernel_names()[function] = name;
}

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pushed = {grid, block, shared_bytes, stream};
  return 0;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                               cudaStream_t* stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return 0;
}

int __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return 0;
}

// ATen's parameters are structs with unset padding, so the log has the operator's arguments.
cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void**, size_t,
                             cudaStream_t stream) {
  if (!fits(grid, block)) return fail(cudaErrorInvalidConfiguration);
  return launch(stream, [&] {
    auto found = kernel_names().find(function);
    Fields fields = describe("aten", found == kernel_names().end() ? "" : found->second, grid);
    describe_operator(fields);
    return fields;
  });
}

cudaError_t __cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** parameters,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(function, grid, block, parameters, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void**) {
  return cudaLaunchKernel(function, config->gridDim, config->blockDim, nullptr, 0, config->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  cudaDeviceProp card;
  cudaGetDeviceProperties(&card, 0);
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  // torch has no binaries for sm_89, which runs those of sm_86.
  const int version = 10 * card.major + card.minor;
  attributes->ptxVersion = attributes->binaryVersion = version == 89 ? 86 : version;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = new CUmod_st;
  if (!memcmp(image, ELFMAG, SELFMAG)) {  // ATen's own compiler may give PTX.
    auto header = static_cast<const Elf64_Ehdr*>(image);
    size_t bytes = header->e_shoff + header->e_shnum * header->e_shentsize;
    (*module)->cubin.assign(static_cast<const char*>(image), bytes);
  }
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  std::ifstream file(path, std::ios::binary);
  *module = new CUmod_st;
  (*module)->cubin.assign(std::istreambuf_iterator<char>(file), {});
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  std::string_view cubin = module->cubin;
  auto info = cubin.empty() ? cubin : section(cubin, std::string(".nv.info.") + name);
  *function = new CUfunc_st{name, adler32(cubin), parameter_bytes(info)};
  write_line(Fields("load", name));
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void**) {
  dim3 grid(config->gridDimX, config->gridDimY, config->gridDimZ);
  if (!fits(grid, {config->blockDimX, config->blockDimY, config->blockDimZ})) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return CUresult(launch(config->hStream, [&] {
    std::string values;
    for (size_t bytes : function->parameter_bytes) values += hex(*parameters++, bytes) + ' ';
    Fields fields = describe("triton", function->name, grid);
    return fields.number("checksum", function->checksum).text("parameters", values);
  }));
}

// ATen compiles a few rare operators when they are first used.
CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, unsigned, CUstream stream, void**, void**) {
  return CUresult(launch_for_operator(stream, "aten", function->name.c_str()));
}

}  // extern "C"
