// Conversion of kernel arguments from Python. Tensors are read through their Python attributes, so one binary
// supports every torch release.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <string>

#include "core/assignment.h"
#include "core/mask_heads.h"
#include "core/sampling.h"

namespace cpseg::python {

namespace py = pybind11;

// Looked up once, when the module loads, and never freed.
struct Torch {
  py::handle tensor, float32, float16, bfloat16, from_numpy, get_num_threads;

  void load() {
    const py::module_ torch = py::module_::import("torch");
    const auto get_attribute = [&](const char* name) { return py::object(torch.attr(name)).release(); };
    float32 = get_attribute("float32");
    float16 = get_attribute("float16");
    bfloat16 = get_attribute("bfloat16");
    tensor = get_attribute("Tensor");
    from_numpy = get_attribute("from_numpy");
    get_num_threads = get_attribute("get_num_threads");
  }
};

inline Torch torch;

// An attribute name as an interned string, which avoids creating and hashing a string on each lookup.
#define CPSEG_NAME(name)                                                 \
  [] {                                                                   \
    static PyObject* const interned = PyUnicode_InternFromString(#name); \
    return interned;                                                     \
  }()

inline py::object steal_or_throw(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// cpseg_fast.compat passes NumPy arrays, which unlike tensors can be read-only or have negative strides.
inline void read_array(const py::array& array, Tensor& tensor) {
  tensor.data = const_cast<void*>(array.data());
  for (int d = 0; d < minimum<int>(array.ndim(), Tensor::kMaxDims); ++d) {
    tensor.size[d] = array.shape(d);
    tensor.stride[d] = array.strides(d) / array.itemsize();
  }
}

inline void read(py::handle source, Tensor& tensor) {
  if (source.is_none()) return;
  if (py::isinstance<py::array>(source)) return read_array(py::reinterpret_borrow<py::array>(source), tensor);
  const py::object dtype = source.attr(CPSEG_NAME(dtype)), shape = source.attr(CPSEG_NAME(shape));
  const py::object stride = steal_or_throw(PyObject_CallMethodNoArgs(source.ptr(), CPSEG_NAME(stride)));
  tensor.data =
      PyLong_AsVoidPtr(steal_or_throw(PyObject_CallMethodNoArgs(source.ptr(), CPSEG_NAME(data_ptr))).ptr());
  tensor.dtype = dtype.is(torch.float32)    ? DType::kFloat32
                 : dtype.is(torch.float16)  ? DType::kFloat16
                 : dtype.is(torch.bfloat16) ? DType::kBFloat16
                                            : DType::kOther;
  for (int d = 0; d < minimum<int>(PyTuple_Size(shape.ptr()), Tensor::kMaxDims); ++d) {
    tensor.size[d] = PyLong_AsLongLong(PyTuple_GetItem(shape.ptr(), d));
    tensor.stride[d] = PyLong_AsLongLong(PyTuple_GetItem(stride.ptr(), d));
  }
}

inline Tensor to_tensor(py::handle source) {
  Tensor tensor;
  read(source, tensor);
  return tensor;
}

#define CPSEG_FIELD(source, name) to_tensor(source.attr(CPSEG_NAME(name)))

template <class T>
T item(py::handle tuple, int i) {
  return py::reinterpret_borrow<py::sequence>(tuple)[i].cast<T>();
}

inline void read(py::handle source, Size& size) { size = {item<int>(source, 0), item<int>(source, 1)}; }

// From (scale_y, scale_x, threshold, offset_y, offset_x).
inline void read(py::handle source, Sampling& sampling) {
  sampling = {{item<float>(source, 0), item<float>(source, 3)},
              {item<float>(source, 1), item<float>(source, 4)},
              item<float>(source, 2)};
}

// Users can construct a ragged batch, so host kernels validate its offsets.
inline void check_starts(const char* name, const Tensor& starts, int64_t total) {
  const int64_t *begin = starts.as<int64_t>(), *end = begin + starts.size[0];
  if (begin == end || *begin != 0 || end[-1] != total || !std::is_sorted(begin, end)) {
    throw py::value_error(std::string(name) + " must be non-decreasing from 0 to " + std::to_string(total));
  }
}

inline void read(py::handle source, Polygons& polygons) {
  const Tensor points = CPSEG_FIELD(source, points), part_starts = CPSEG_FIELD(source, part_starts);
  const Tensor instance_starts = CPSEG_FIELD(source, instance_starts), holes = CPSEG_FIELD(source, holes);
  if (source.attr(CPSEG_NAME(points)).attr(CPSEG_NAME(is_cpu)).cast<bool>()) {
    check_starts("part_starts", part_starts, points.size[0]);
    check_starts("instance_starts", instance_starts, holes.size[0]);
  }
  polygons = {points.as<Point>(), part_starts.as<int64_t>(),   instance_starts.as<int64_t>(),
              holes.as<bool>(),   instance_starts.size[0] - 1, holes.size[0],
              points.size[0]};
}

// Reads a sequence of Python `Level` tuples.
inline void read(py::handle source, Pyramid& pyramid) {
  if (py::len(source) > kMaxLevels) throw py::value_error("the number of pyramid levels exceeds kMaxLevels");
  for (const py::handle level : source) {
    const int rows = item<int>(level, 1), columns = item<int>(level, 2);
    pyramid.levels[pyramid.level_count++] = {
        item<int>(level, 0),   rows, columns, pyramid.location_count, item<double>(level, 3),
        item<double>(level, 4)};
    pyramid.location_count += int64_t{rows} * columns;
  }
}

inline void read(py::handle source, MaskHeads& heads) {
  heads = {CPSEG_FIELD(source, features),
           CPSEG_FIELD(source, params),
           CPSEG_FIELD(source, locations),
           CPSEG_FIELD(source, scales),
           CPSEG_FIELD(source, image_index),
           CPSEG_FIELD(source, weight),
           source.attr(CPSEG_NAME(stride)).cast<int>()};
}

inline void read(py::handle source, PolarTargets& targets) {
  targets = {CPSEG_FIELD(source, labels),   CPSEG_FIELD(source, valid),     CPSEG_FIELD(source, index),
             CPSEG_FIELD(source, instance), CPSEG_FIELD(source, origins),   CPSEG_FIELD(source, distances),
             CPSEG_FIELD(source, offsets),  CPSEG_FIELD(source, centerness)};
}

}  // namespace cpseg::python

// Defines a pybind11 argument caster for `Type` that calls its overload of `read`.
#define CPSEG_ARGUMENT(Type)                       \
  template <>                                      \
  struct pybind11::detail::type_caster<Type> {     \
    PYBIND11_TYPE_CASTER(Type, const_name(#Type)); \
    bool load(handle source, bool) {               \
      cpseg::python::read(source, value = Type{}); \
      return true;                                 \
    }                                              \
  }

CPSEG_ARGUMENT(cpseg::Tensor);
CPSEG_ARGUMENT(cpseg::Size);
CPSEG_ARGUMENT(cpseg::Sampling);
CPSEG_ARGUMENT(cpseg::Pyramid);
CPSEG_ARGUMENT(cpseg::MaskHeads);
CPSEG_ARGUMENT(cpseg::PolarTargets);
