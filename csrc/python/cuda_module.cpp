#include "cuda/kernels.h"
#include "python/casters.h"

namespace cpseg::python {

// From (stream, allocate): a stream's handle, and a function from a number of bytes to an address.
inline void read(py::handle source, cuda::LaunchContext& context) {
  context.stream = reinterpret_cast<void*>(item<std::uintptr_t>(source, 0));
  context.allocate = [allocate = item<py::function>(source, 1)](int64_t bytes) {
    return reinterpret_cast<void*>(allocate(bytes).cast<std::uintptr_t>());
  };
}

inline void read(py::handle source, cuda::Shapes& shapes) {
  shapes.has_contours = py::isinstance(source, torch.tensor);
  if (shapes.has_contours) return read(source, shapes.contours);
  read(source, shapes.polygons);
}

}  // namespace cpseg::python

CPSEG_ARGUMENT(cpseg::Polygons);
CPSEG_ARGUMENT(cpseg::cuda::LaunchContext);
CPSEG_ARGUMENT(cpseg::cuda::Shapes);

PYBIND11_MODULE(CPSEG_MODULE, module) {
  using namespace cpseg;
  python::torch.load();

#define KERNEL(name) module.def(#name, &cuda::name)
  KERNEL(polar_encode);
  KERNEL(polar_targets);
  KERNEL(polar_iou_loss);
  KERNEL(polar_iou_loss_backward);
  KERNEL(rasterize);
  KERNEL(rasterize_rle);
  KERNEL(fuse_masks);
  KERNEL(fuse_masks_rle);
  module.def("get_launch_count", &cuda::get_launch_count);
  module.def("get_device_error", &cuda::get_device_error);
}
