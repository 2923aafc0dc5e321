#include "mapped_file.h"

#include <pybind11/numpy.h>
#include <sys/mman.h>

#include <cstdint>

namespace py = pybind11;

namespace {

struct Mapping {
  void* address;
  size_t size;
  ~Mapping() { munmap(address, size); }
};

// The first `size` bytes of an open file, as a read-only array that outlives the descriptor.
py::array_t<uint8_t> map_file(int descriptor, size_t size) {
  if (size == 0) return py::array_t<uint8_t>(0);
  void* address = mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor, 0);
  if (address == MAP_FAILED) {
    PyErr_SetFromErrno(PyExc_OSError);
    throw py::error_already_set();
  }
  const py::capsule owner(new Mapping{address, size},
                          [](void* mapping) { delete static_cast<Mapping*>(mapping); });
  py::array_t<uint8_t> bytes(size, static_cast<const uint8_t*>(address), owner);
  bytes.attr("flags").attr("writeable") = false;
  return bytes;
}

}  // namespace

void bind_mapped_file(py::module_& module) { module.def("map_file", &map_file); }
