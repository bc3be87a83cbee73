// Parses the usual polygon segmentations from JSON text, without creating a Python float for each coordinate.
#pragma once

#include <charconv>
#include <memory>
#include <tuple>

#include "python/cpu_casters.h"

namespace cpseg::python {

// Appends `text`, which is valid JSON, if it is a list of flat polygons of three points or more. Otherwise
// returns false and leaves `batch` unchanged.
inline bool append_polygon_json(const char* text, const char* end, cpu::PolygonBatch& batch) {
  const auto consume = [&](char symbol) {
    const auto skip_whitespace = [&] {
      while (text < end && *text <= ' ') ++text;
    };
    skip_whitespace();
    if (text == end || *text != symbol) return false;
    ++text;
    skip_whitespace();
    return true;
  };
  const auto append_part = [&] {
    if (!consume('[')) return false;
    int64_t count = 0;
    do {
      double value = 0;
      const auto [next, error] = std::from_chars(text, end, value);
      if (error != std::errc()) return false;
      batch.coordinates.push_back(value);
      text = next;
      ++count;
    } while (consume(','));
    batch.end_part(false);
    return count >= 6 && count % 2 == 0 && consume(']');
  };

  const int64_t coordinate_count = batch.coordinates.size(), part_count = batch.holes.size();
  bool is_valid = consume('[') && append_part();
  while (is_valid && consume(',')) is_valid = append_part();
  if (is_valid && consume(']')) {
    batch.end_instance();
    return true;
  }
  batch.coordinates.resize(coordinate_count);
  batch.part_starts.resize(part_count + 1);
  batch.holes.resize(part_count);
  return false;
}

// Returns the buffers of the entries that `append_polygon_json` accepts, and a flag for each entry. Entries
// without the buffer protocol are skipped.
inline auto read_polygon_json(const py::list& entries) {
  cpu::PolygonBatch batch;
  cpu::Buffer<bool> is_parsed;
  for (const py::handle entry : entries) {
    if (!PyObject_CheckBuffer(entry.ptr())) {
      is_parsed.push_back(false);
      continue;
    }
    Py_buffer view;
    if (PyObject_GetBuffer(entry.ptr(), &view, PyBUF_SIMPLE)) throw py::error_already_set();
    const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&view, PyBuffer_Release);
    const char* text = static_cast<const char*>(view.buf);
    is_parsed.push_back(append_polygon_json(text, text + view.len, batch));
  }
  return std::tuple(std::move(batch.coordinates), std::move(batch.part_starts),
                    std::move(batch.instance_starts), std::move(batch.holes), std::move(is_parsed));
}

}  // namespace cpseg::python
