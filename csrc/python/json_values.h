// Readers for the decoded JSON values of a COCO file. Errors name the index of the entry.
#pragma once

#include <optional>

#include "cpu/raster/coco_counts.h"
#include "python/casters.h"

namespace cpseg::python {

using cpu::Bounds;
using cpu::Buffer;

// Runs `body` and prefixes the message of any std::invalid_argument with the entry's index.
template <class Body>
void with_entry_context(int64_t index, Body body) {
  try {
    body();
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument("entry " + std::to_string(index) + ": " + error.what());
  }
}

[[noreturn]] inline void throw_unexpected_value(const std::string& expected, py::handle actual) {
  PyErr_Clear();
  const bool use_repr = actual.is_none() || PyFloat_Check(actual.ptr()) || PyBool_Check(actual.ptr());
  throw std::invalid_argument(expected + ", not " +
                              (use_repr ? std::string(py::repr(actual)) : Py_TYPE(actual.ptr())->tp_name));
}

inline bool is_text(py::handle value) { return PyUnicode_Check(value.ptr()) || PyBytes_Check(value.ptr()); }

// The items of a list, tuple or array, copied to a tuple so that Python callbacks cannot modify them.
class SequenceSnapshot {
 public:
  SequenceSnapshot(py::handle source, const char* expected) {
    if (!PySequence_Check(source.ptr()) || is_text(source)) throw_unexpected_value(expected, source);
    tuple_ = py::reinterpret_steal<py::object>(PySequence_Tuple(source.ptr()));
    if (!tuple_) throw_unexpected_value(expected, source);
  }
  int64_t size() const { return PyTuple_GET_SIZE(tuple_.ptr()); }
  py::handle operator[](int64_t i) const { return PyTuple_GET_ITEM(tuple_.ptr(), i); }

 private:
  py::object tuple_;
};

inline double to_number(py::handle value, const char* expected) {
  if (PyFloat_CheckExact(value.ptr())) return PyFloat_AS_DOUBLE(value.ptr());
  const double number =
      PyLong_CheckExact(value.ptr()) ? PyLong_AsDouble(value.ptr()) : PyFloat_AsDouble(value.ptr());
  if (number == -1 && PyErr_Occurred()) throw_unexpected_value(expected, value);
  return number;
}

// Accepts integral floats such as 12.0. Clamps to +-2^53, which every caller rejects as out of range.
inline int64_t to_integer(py::handle value, const char* expected) {
  const double number = to_number(value, expected);
  if (number != std::floor(number)) throw_unexpected_value(expected, value);
  return int64_t(clamp(number, -0x1p53, 0x1p53));
}

// One {"size", "counts"} object. After construction, parse() does not need the GIL.
struct CocoRle {
  Size size;
  py::object owner;  // keeps `text` alive
  std::optional<std::string_view> text;
  Buffer<int64_t> counts;

  explicit CocoRle(py::handle entry) {
    if (!PyDict_Check(entry.ptr()))
      throw_unexpected_value("an RLE must be a dict with 'size' and 'counts'", entry);
    static PyObject *size_key = PyUnicode_InternFromString("size"),
                    *counts_key = PyUnicode_InternFromString("counts");
    const auto size_list = py::reinterpret_borrow<py::object>(PyDict_GetItem(entry.ptr(), size_key));
    owner = py::reinterpret_borrow<py::object>(PyDict_GetItem(entry.ptr(), counts_key));
    if (!size_list || !owner)
      throw std::invalid_argument(size_list ? "the RLE has no 'counts'" : "the RLE has no 'size'");
    read_size(SequenceSnapshot(size_list, "size must be [height, width]"));

    if (PyBytes_Check(owner.ptr())) {
      text.emplace(PyBytes_AS_STRING(owner.ptr()), PyBytes_GET_SIZE(owner.ptr()));
    } else if (PyUnicode_Check(owner.ptr())) {
      if (!PyUnicode_IS_ASCII(owner.ptr()))
        throw std::invalid_argument("counts contain a character outside '0' to 'o'");
      text.emplace(static_cast<char*>(PyUnicode_DATA(owner.ptr())), PyUnicode_GET_LENGTH(owner.ptr()));
    } else {
      const SequenceSnapshot items(owner, "counts must be a string or a list");
      counts.resize(items.size());
      for (int64_t i = 0; i < items.size(); ++i) counts[i] = to_integer(items[i], "counts must be integers");
    }
  }

  void read_size(const SequenceSnapshot& size_list) {
    if (size_list.size() != 2) throw std::invalid_argument("size must be [height, width]");
    const int64_t height = to_integer(size_list[0], "size must be integers");
    const int64_t width = to_integer(size_list[1], "size must be integers");
    if (minimum(height, width) < 0 || maximum(height, width) > kMaxCoordinate) {
      throw std::invalid_argument("size " + format_size(height, width) +
                                  " must have sides from 0 to 1048576");
    }
    size = {int(height), int(width)};
  }

  static std::string format_size(int64_t height, int64_t width) {
    return "[" + std::to_string(height) + ", " + std::to_string(width) + "]";
  }

  void parse(Bounds& bounds) const {
    text ? cpu::read_counts(*text, size.area(), bounds) : cpu::read_counts(counts, size.area(), bounds);
  }
};

struct CocoRleBatch {
  std::vector<CocoRle> entries;
  int64_t grain;  // entries per parallel chunk

  explicit CocoRleBatch(py::handle source) {
    const SequenceSnapshot items(source, "expected a list of RLE dicts");
    entries.reserve(items.size());
    int64_t length = 0;
    for (int64_t n = 0; n < items.size(); ++n) {
      with_entry_context(n, [&] { entries.emplace_back(items[n]); });
      length += entries[n].text ? entries[n].text->size() : entries[n].counts.size();
    }
    grain = cpu::compute_grain(1 << 13, length / maximum<int64_t>(items.size(), 1));
  }

  int64_t size() const { return entries.size(); }
  void parse(int64_t n, Bounds& bounds) const {
    with_entry_context(n, [&] { entries[n].parse(bounds); });
  }
};

}  // namespace cpseg::python
