#include "heap.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace {

bool keep_freed_memory() {
#ifdef __GLIBC__
  // No block gets a mapping of its own, and the heap never shrinks. Fast bins go too: they hold on
  // to the scraps that aligning a tensor leaves, so freed tensors cannot merge and the heap grows.
  return mallopt(M_MMAP_MAX, 0) && mallopt(M_TRIM_THRESHOLD, -1) && mallopt(M_MXFAST, 0);
#else
  return false;
#endif
}

}  // namespace

void bind_heap(pybind11::module_& module) { module.def("keep_freed_memory", keep_freed_memory); }
