// Bindings specific to the CPU module: the thread count, RLEs, contours and variable-length results.
#pragma once

#include <optional>

#include "cpu/raster/contour_tracer.h"
#include "python/casters.h"

namespace cpseg::python {

// OpenMP threads do not survive a fork, so a forked child must run single-threaded to avoid a deadlock.
inline bool is_forked_child = false;

struct UseTorchThreads {
  UseTorchThreads() { cpu::thread_count = is_forked_child ? 1 : torch.get_num_threads().cast<int>(); }
};

using KernelCall = py::call_guard<UseTorchThreads, py::gil_scoped_release>;

inline void read(py::handle source, cpu::RLE& rle) {
  const Tensor bounds = CPSEG_FIELD(source, bounds), starts = CPSEG_FIELD(source, starts);
  check_starts("starts", starts, bounds.size[0]);
  rle = {bounds.as<int64_t>(), starts.as<int64_t>(), starts.size[0] - 1, {}};
  read(source.attr(CPSEG_NAME(size)), rle.size);
}

// Binds the functions of coco.cpp, which read and write COCO's JSON objects.
void bind_coco(py::module_& module);

}  // namespace cpseg::python

CPSEG_ARGUMENT(cpseg::cpu::RLE);

// Also accepts contours [N,K,2] in float32 or a 16-bit type, converted to Polygons for the duration of the
// call.
template <>
struct pybind11::detail::type_caster<cpseg::Polygons> {
  PYBIND11_TYPE_CASTER(cpseg::Polygons, const_name("Polygons"));
  std::optional<cpseg::cpu::PolygonBatch> batch;

  bool load(handle source, bool) {
    using namespace cpseg;
    if (!isinstance(source, python::torch.tensor)) {
      python::read(source, value);
      return true;
    }
    batch.emplace().add_contours(python::to_tensor(source));
    value = batch->view();
    return true;
  }
};

// A Buffer is returned as a one-dimensional tensor that owns its memory.
template <class T>
struct pybind11::detail::type_caster<cpseg::cpu::Buffer<T>> {
  using Buffer = cpseg::cpu::Buffer<T>;
  static constexpr auto name = const_name("Tensor");

  static handle cast(Buffer&& source, return_value_policy, handle) {
    source.reserve_additional(!source.size());  // NumPy needs a non-null pointer to set the stride
    Buffer* buffer = new Buffer(std::move(source));
    const capsule owner(buffer, [](void* pointer) { delete static_cast<Buffer*>(pointer); });
    return cpseg::python::torch.from_numpy(array_t<T>(buffer->size(), buffer->begin(), owner)).release();
  }
};
