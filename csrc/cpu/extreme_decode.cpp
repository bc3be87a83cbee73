// Grouping uses branch and bound. Peaks are sorted by rank, and a group's score is monotonic in each term,
// including rounding. Each loop therefore has an exact upper bound on its remaining scores, and exits when
// that bound is below the top-k cutoff.
#include <array>

#include "cpu/common/peaks.h"
#include "cpu/kernels.h"

namespace cpseg::cpu {
namespace {

enum PointType { kTop, kLeft, kBottom, kRight, kCenter };

struct Peak {
  float score;
  int label, x, y, rank;
};

using Peaks = std::vector<Peak>;

// High 64 bits: the score's bit pattern. Low 64 bits: the four peaks' ranks, 16 bits each, inverted.
using GroupKey = unsigned __int128;

template <class T>
const T* get_map(const T* data, const Tensor& maps, int64_t image, int point_type, int64_t channel) {
  return data + image * maps.stride[0] + point_type * maps.stride[1] + channel * maps.stride[2];
}

class PeakGrouper {
 public:
  PeakGrouper(const Tensor& heatmaps, int64_t image, float threshold, float weight, int64_t count)
      : heatmaps_(heatmaps), image_(image), threshold_(threshold), weight_(weight), top_groups_(count) {}

  const std::vector<GroupKey>& sort_descending() { return top_groups_.sort_descending(); }

  // Requires peaks of a single class, with at least one of each point type.
  void group_peaks(const std::array<Peaks, 4>& peaks) {
    const auto& [tops, lefts, bottoms, rights] = peaks;
    const float max_center = load_center_map(tops[0].label);
    Peaks valid_lefts(lefts.size()), valid_rights(rights.size());
    for (const Peak& top : tops) {
      for (const Peak& bottom : bottoms) {
        if (is_below_cutoff(top, lefts[0], bottom, rights[0], max_center)) break;
        const int row = (top.y + bottom.y) / 2;
        if (top.y > bottom.y || row_maxima_[row] < threshold_ ||
            is_below_cutoff(top, lefts[0], bottom, rights[0], row_maxima_[row]))
          continue;

        // For a fixed top and bottom, every valid left peak is compatible with every valid right peak.
        Peak *lefts_end = valid_lefts.data(), *rights_end = valid_rights.data();
        for (const Peak& left : lefts) {
          *lefts_end = left;
          lefts_end += (top.y <= left.y) & (left.y <= bottom.y) & (left.x <= minimum(top.x, bottom.x));
        }
        for (const Peak& right : rights) {
          *rights_end = right;
          rights_end += (top.y <= right.y) & (right.y <= bottom.y) & (right.x >= maximum(top.x, bottom.x));
        }
        if (rights_end > valid_rights.data())
          enumerate_left_right(top, bottom, valid_lefts.data(), lefts_end, valid_rights.data(), rights_end);
      }
    }
  }

 private:
  void enumerate_left_right(const Peak& top, const Peak& bottom, const Peak* left, const Peak* lefts_end,
                            const Peak* rights, const Peak* rights_end) {
    const int row = (top.y + bottom.y) / 2;
    const float* centers = &centers_[row * heatmaps_.size[4]];
    for (; left < lefts_end && !is_below_cutoff(top, *left, bottom, *rights, row_maxima_[row]); ++left) {
      for (const Peak* right = rights; right < rights_end; ++right) {
        const float center = centers[(left->x + right->x) / 2];
        if (center < threshold_) continue;
        if (is_below_cutoff(top, *left, bottom, *right, row_maxima_[row])) break;
        top_groups_.push(make_key(top, *left, bottom, *right, center));
      }
    }
  }

  CPSEG_INLINE GroupKey make_key(const Peak& top, const Peak& left, const Peak& bottom, const Peak& right,
                                 float center) const {
    const float score =
        (top.score + left.score + bottom.score + right.score + weight_ * center) / (4 + weight_);
    const uint64_t ranks =
        uint64_t(top.rank) << 48 | uint64_t(left.rank) << 32 | uint64_t(bottom.rank) << 16 | right.rank;
    return GroupKey{bit_cast<uint32_t>(score)} << 64 | ~ranks;
  }

  CPSEG_INLINE bool is_below_cutoff(const Peak& top, const Peak& left, const Peak& bottom, const Peak& right,
                                    float center) const {
    return make_key(top, left, bottom, right, center) <= top_groups_.cutoff();
  }

  // Loads the center heatmap of class `label` and returns its maximum.
  float load_center_map(int label) {
    const int64_t height = heatmaps_.size[3], width = heatmaps_.size[4];
    centers_.resize(height * width);
    row_maxima_.resize(height);
    visit_floats(heatmaps_, [&](const auto* data) {
      for (int64_t y = 0; y < height; ++y) {
        const auto* source = get_map(data, heatmaps_, image_, kCenter, label) + y * heatmaps_.stride[3];
        float* output = &centers_[y * width];
        int max_bits = 0;  // non-negative floats are ordered like their bit patterns
        for (int64_t x = 0; x < width; ++x)
          max_bits = maximum(max_bits, bit_cast<int>(output[x] = clamp_heat(to_float(source[x]))));
        row_maxima_[y] = bit_cast<float>(max_bits);
      }
    });
    return *std::max_element(row_maxima_.begin(), row_maxima_.end());
  }

  const Tensor& heatmaps_;
  const int64_t image_;
  const float threshold_, weight_;
  TopK<GroupKey> top_groups_;
  Buffer<float> centers_, row_maxima_;  // one class's center heatmap, and its maximum per row
};

// Returns the top `k` peaks of each image and point type as B*4 lists, sorted by rank.
std::vector<Peaks> find_peaks(const Tensor& heatmaps, int k, float threshold, float aggregation) {
  const Size size{int(heatmaps.size[3]), int(heatmaps.size[4])};
  const int64_t list_count = heatmaps.size[0] * 4, class_count = heatmaps.size[2];
  const int64_t part_count = minimum(class_count, ceil_div<int64_t>(2 * thread_count, list_count));
  std::vector<TopK<uint64_t>> partial_top_peaks(list_count * part_count, TopK<uint64_t>(k));
  parallel_for(list_count * part_count, compute_grain(1 << 12, class_count / part_count * size.area()),
               [&](int64_t item) {
                 const int64_t image = item / part_count / 4, part = item % part_count,
                               last = class_count * (part + 1) / part_count;
                 const int point_type = int(item / part_count % 4);
                 PeakFinder finder(size, heatmaps.stride[3], point_type == kTop || point_type == kBottom,
                                   aggregation, threshold);
                 TopK<uint64_t> top_peaks(k);
                 visit_floats(heatmaps, [&](const auto* data) {
                   const auto map = [&](int64_t c) {
                     return get_map(data, heatmaps, image, point_type, minimum(c, last - 1));
                   };
                   for (int64_t c = class_count * part / part_count; c < last; ++c)
                     finder.find_peaks(map(c), map(c + 1), c * size.area(), top_peaks);
                 });
                 partial_top_peaks[item] = std::move(top_peaks);
               });

  std::vector<Peaks> peaks(list_count);
  for (int64_t list = 0; list < list_count; ++list) {
    TopK<uint64_t>& top_peaks = partial_top_peaks[list * part_count];
    for (int64_t part = 1; part < part_count; ++part)
      for (const uint64_t key : partial_top_peaks[list * part_count + part].sort_descending())
        top_peaks.push(key);
    for (const uint64_t key : top_peaks.sort_descending()) {
      const int64_t index = PeakKey::index(key), cell = index % size.area();
      peaks[list].push_back({PeakKey::score(key), int(index / size.area()), int(cell % size.width),
                             int(cell / size.width), int(peaks[list].size())});
    }
  }
  return peaks;
}

float get_offset(const Tensor& offsets, int64_t image, int point_type, int axis, const Peak& peak) {
  float offset = 0.5f;
  if (!offsets) return offset;
  visit_floats(offsets, [&](const auto* data) {
    offset = to_float(get_map(data, offsets, image, point_type,
                              axis)[peak.y * offsets.stride[3] + peak.x * offsets.stride[4]]);
  });
  return offset;
}

}  // namespace

void extreme_decode(const Tensor& heatmaps, const Tensor& offsets, int k, float peak_threshold,
                    float center_threshold, float aggregation, float center_weight, const Tensor& points,
                    const Tensor& scores, const Tensor& labels) {
  const std::vector<Peaks> all_peaks = find_peaks(heatmaps, k, peak_threshold, aggregation);
  parallel_for(heatmaps.size[0], 1, [&](int64_t image) {
    const Peaks* peaks = &all_peaks[4 * image];
    std::vector<std::array<Peaks, 4>> peaks_by_class(heatmaps.size[2]);
    for (int point_type = 0; point_type < 4; ++point_type)
      for (const Peak& peak : peaks[point_type]) peaks_by_class[peak.label][point_type].push_back(peak);

    PeakGrouper grouper(heatmaps, image, center_threshold, center_weight, scores.size[1]);
    for (const auto& class_peaks : peaks_by_class)
      if (std::none_of(class_peaks.begin(), class_peaks.end(),
                       [](const Peaks& list) { return list.empty(); }))
        grouper.group_peaks(class_peaks);

    int64_t row = image * scores.size[1];
    for (const GroupKey key : grouper.sort_descending()) {
      scores.as<float>()[row] = bit_cast<float>(uint32_t(key >> 64));
      for (int point_type = 0; point_type < 4; ++point_type) {
        const Peak& peak = peaks[point_type][uint16_t(~key >> (48 - 16 * point_type))];
        points.as<float>()[8 * row + 2 * point_type] =
            peak.x + get_offset(offsets, image, point_type, 0, peak);
        points.as<float>()[8 * row + 2 * point_type + 1] =
            peak.y + get_offset(offsets, image, point_type, 1, peak);
        labels.as<int64_t>()[row] = peak.label;
      }
      ++row;
    }
  });
}

}  // namespace cpseg::cpu
