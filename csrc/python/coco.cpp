// Conversion between COCO segmentations, as decoded by the json module, and flat tensors.
#include <numeric>
#include <tuple>

#include "cpu/kernels.h"
#include "cpu/raster/contour_tracer.h"
#include "python/cpu_casters.h"
#include "python/json_values.h"

namespace cpseg::python {
namespace {

// -> (bounds, starts), (height, width)
auto read_rles(py::handle source) {
  const CocoRleBatch batch(source);
  const Size size = batch.size() ? batch.entries[0].size : Size{0, 0};
  for (int64_t n = 1; n < batch.size(); ++n) {
    const Size entry_size = batch.entries[n].size;
    if (entry_size.height == size.height && entry_size.width == size.width) continue;
    with_entry_context(n, [&] {
      throw std::invalid_argument("size " + CocoRle::format_size(entry_size.height, entry_size.width) +
                                  " differs from entry 0's " + CocoRle::format_size(size.height, size.width));
    });
  }
  cpu::RleBuffers runs = cpu::build_rle_batch(
      batch.size(), batch.grain, [&](int64_t n, cpu::NoScratch, Bounds& bounds) { batch.parse(n, bounds); });
  return std::pair(std::move(runs), std::pair(size.height, size.width));
}

// For cpseg_fast.compat: `compute_row(mask, size, out)` writes kWidth values per entry. The entries' sizes
// may differ.
template <class T, int kWidth, class ComputeRow>
py::array_t<T> map_rles(py::handle source, ComputeRow compute_row) {
  const CocoRleBatch batch(source);
  py::array_t<T> values(kWidth * batch.size());
  T* out = values.mutable_data();
  cpu::parallel_for<Bounds>(batch.size(), batch.grain, [&](int64_t n, Bounds& bounds) {
    bounds.clear();
    batch.parse(n, bounds);
    compute_row(bounds, batch.entries[n].size, out + kWidth * n);
  });
  return values;
}

auto coco_areas(py::handle source) {
  return map_rles<uint32_t, 1>(
      source, [](cpu::RleMask mask, Size, uint32_t* out) { *out = cpu::compute_area(mask); });
}

// As (x, y, width, height).
auto coco_boxes(py::handle source) {
  return map_rles<double, 4>(source, [](cpu::RleMask mask, Size size, double* out) {
    const cpu::PixelBox box = cpu::compute_bounding_box(mask, size.height);
    out[0] = box.x0;
    out[1] = box.y0;
    out[2] = box.x1 - box.x0;
    out[3] = box.y1 - box.y0;
  });
}

// `text` is known to be ASCII, so this skips a decoder's validation.
py::object to_str(const Buffer<char>& text) {
  py::object result = steal_or_throw(PyUnicode_New(text.size(), 127));
  memcpy(PyUnicode_DATA(result.ptr()), text.begin(), text.size());
  return result;
}

// Counts are bytes if `as_bytes`, as in pycocotools, and otherwise str, as JSON requires.
py::list write_rles(const cpu::RLE& rle, bool as_bytes) {
  std::vector<Buffer<char>> texts(rle.count);
  cpu::parallel_for(rle.count, cpu::compute_grain(1 << 11, rle.get_mean_bound_count()), [&](int64_t n) {
    Buffer<char> text;
    cpu::write_counts(rle[n], rle.size.area(), text);
    texts[n] = std::move(text);
  });
  const py::str size_key("size"), counts_key("counts");
  const py::int_ height(rle.size.height), width(rle.size.width);
  py::list entries(rle.count);
  for (int64_t n = 0; n < rle.count; ++n) {
    py::list size(2);
    size[0] = height;
    size[1] = width;
    const Buffer<char>& text = texts[n];
    py::dict entry;
    entry[size_key] = size;
    entry[counts_key] = as_bytes ? py::bytes(text.begin(), text.size()) : to_str(text);
    entries[n] = entry;
  }
  return entries;
}

// Encodes a list of counts as a string without normalizing it: pycocotools preserves empty runs here.
py::bytes compress_counts(py::handle source) {
  const CocoRle entry(source);
  Bounds bounds;
  entry.parse(bounds);
  if (!entry.text)
    std::partial_sum(entry.counts.begin(), entry.counts.end(), bounds.resize(entry.counts.size()));
  Buffer<char> text;
  cpu::write_counts(bounds, entry.size.area(), text);
  return py::bytes(text.begin(), text.size());
}

void read_part(const SequenceSnapshot& numbers, cpu::PolygonBatch& batch) {
  double* out = batch.coordinates.reserve_additional(numbers.size());
  for (int64_t i = 0; i < numbers.size(); ++i) out[i] = to_number(numbers[i], "coordinates must be numbers");
  if (numbers.size() < 6) return;
  if (numbers.size() % 2) {
    throw std::invalid_argument("a polygon has an odd number of coordinates, " +
                                std::to_string(numbers.size()));
  }
  batch.coordinates.set_end(out + numbers.size());
  batch.end_part(false);
}

// -> coordinates, part_starts, instance_starts, holes
auto release_buffers(cpu::PolygonBatch batch) {
  return std::tuple(std::move(batch.coordinates), std::move(batch.part_starts),
                    std::move(batch.instance_starts), std::move(batch.holes));
}

cpu::PolygonBatch parse_segmentations(py::handle source) {
  const SequenceSnapshot entries(source, "expected a list of segmentations");
  cpu::PolygonBatch batch;
  cpu::ContourTracer tracer;
  Bounds bounds;
  for (int64_t n = 0; n < entries.size(); ++n) {
    with_entry_context(n, [&] {
      if (PyDict_Check(entries[n].ptr())) {
        const CocoRle entry(entries[n]);
        bounds.clear();
        entry.parse(bounds);
        return tracer.trace(bounds, entry.size.height, batch);
      }
      const SequenceSnapshot parts(entries[n], "a segmentation must be a list of polygons or an RLE dict");
      for (int64_t i = 0; i < parts.size(); ++i)
        read_part(SequenceSnapshot(parts[i], "a polygon must be a list [x, y, x, y, ...]"), batch);
      batch.end_instance();
    });
  }
  return batch;
}

auto read_segmentations(py::handle source) { return release_buffers(parse_segmentations(source)); }

// For cpseg_fast.compat. Avoids intermediate tensors, which cost more than rasterizing one polygon.
py::list encode_segmentations(py::handle source, Size size) {
  const cpu::PolygonBatch batch = parse_segmentations(source);
  const auto [bounds, starts] = [&] {
    const py::gil_scoped_release release_gil;
    return cpu::rasterize_rle(batch.view(), size);
  }();
  return write_rles({bounds.begin(), starts.begin(), starts.size() - 1, size}, true);
}

auto trace_rle(const cpu::RLE& rle) {
  cpu::PolygonBatch batch;
  cpu::ContourTracer tracer;
  for (int64_t n = 0; n < rle.count; ++n) tracer.trace(rle[n], rle.size.height, batch);
  return release_buffers(std::move(batch));
}

}  // namespace

void bind_coco(py::module_& module) {
  module.def("read_rles", &read_rles, py::call_guard<UseTorchThreads>());
  module.def("write_rles", &write_rles, py::call_guard<UseTorchThreads>());
  module.def("coco_areas", &coco_areas, py::call_guard<UseTorchThreads>());
  module.def("coco_boxes", &coco_boxes, py::call_guard<UseTorchThreads>());
  module.def("compress_counts", &compress_counts);
  module.def("read_segmentations", &read_segmentations);
  module.def("encode_segmentations", &encode_segmentations, py::call_guard<UseTorchThreads>());
  module.def("trace_rle", &trace_rle, KernelCall());
}

}  // namespace cpseg::python
