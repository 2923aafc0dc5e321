#include "targets.h"

#include "../threads.h"

void megatron::bind_kernels(pybind11::module_& module) {
  pybind11::dict sets;
  const auto add = [&](const char* name, void bind(pybind11::module_)) {
    const pybind11::module_ kernels = module.def_submodule(name);
    bind(kernels);
    sets[name] = kernels;
  };
  bool is_intel = false, has_bfloat16 = false;
#ifdef __x86_64__
  is_intel = __builtin_cpu_is("intel");
  has_bfloat16 = __builtin_cpu_supports("avx512bf16");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    add("avx512", avx512::bind);
  }
  // F16C is older than both of these, and older compilers cannot ask for it.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) add("avx2", avx2::bind);
#endif
  add("baseline", baseline::bind);
  module.attr("instruction_sets") = sets;
  module.attr("cpu_is_intel") = is_intel;
  module.attr("cpu_has_bfloat16") = has_bfloat16;
  module.def("set_threads", set_threads);
}
