#include "cuda/common/launch.cuh"
#include "cuda/geometry/assignment.cuh"
#include "cuda/geometry/polar_encoder.cuh"

namespace cpseg::cuda {
namespace {

__global__ void __launch_bounds__(kMaxEncoderThreads)
    polar_encode_kernel(const __grid_constant__ Polygons polygons,
                        const __grid_constant__ RayDirections directions, const Point* origins,
                        const int64_t* instance, float* distances, float* offsets) {
  const Outline outline(polygons, instance[blockIdx.x]);
  store_row(encode_outline(outline, origins[blockIdx.x], directions, offsets), directions.ray_count,
            distances, offsets);
}

// The per-row outputs of `PolarTargets`.
struct TargetRows {
  bool* valid;
  int64_t *index, *instance;
  float *origins, *distances, *offsets, *centerness;
};

// One block per target row: finds the row's location, replaces its assignment entry with the class label, and
// encodes the outline.
__global__ void __launch_bounds__(kMaxEncoderThreads)
    polar_targets_kernel(const __grid_constant__ Polygons polygons,
                         const __grid_constant__ RayDirections directions,
                         const __grid_constant__ Assignment assignment, const int64_t* labels,
                         TargetRows out) {
  __shared__ int64_t instance;
  __shared__ Point origin;

  const int64_t row = blockIdx.x;
  const int64_t index = get_warp_index() == 0 ? assignment.positives.find_by_rank(int(row)) : -1;
  if (threadIdx.x == 0) {
    instance = -1;
    origin = {0, 0};
    if (index >= 0) {
      const int64_t assigned_instance = assignment.assigned[index];
      instance = assigned_instance < assignment.instance_count
                     ? assigned_instance
                     : assigned_instance - assignment.instance_count;
      origin = assignment.pyramid.location(index % assignment.pyramid.location_count);
      assignment.assigned[index] = labels[instance];
    }
    out.valid[row] = index >= 0;
    out.index[row] = maximum<int64_t>(index, 0);
    out.instance[row] = maximum<int64_t>(instance, 0);
    out.origins[2 * row] = float(origin.x);
    out.origins[2 * row + 1] = float(origin.y);
  }
  __syncthreads();

  PolarPoint point{1, 0};
  float min_distance = 0, max_distance = 1;
  if (instance >= 0) {
    point = encode_outline(Outline(polygons, instance), origin, directions, out.offsets);
    min_distance = block_reduce(point.distance, MinOp());
    max_distance = block_reduce(point.distance, MaxOp());
  }
  store_row(point, directions.ray_count, out.distances, out.offsets);
  if (threadIdx.x == 0) out.centerness[row] = compute_centerness(min_distance, max_distance);
}

}  // namespace

void polar_encode(const LaunchContext& context, const Polygons& polygons, const Tensor& origins,
                  const Tensor& instance, const Tensor& distances, const Tensor& offsets) {
  const RayDirections directions(distances.size[1]);
  launch_kernel(context, polar_encode_kernel, origins.size[0], directions.get_thread_count(), polygons,
                directions, origins.as<Point>(), instance.as<int64_t>(), distances.as<float>(),
                offsets.as<float>());
}

void polar_targets(const LaunchContext& context, const Polygons& polygons, const Tensor& labels,
                   const Tensor& image_index, const Tensor& crowd, const Pyramid& pyramid, double radius,
                   bool ensure_positive, const PolarTargets& out) {
  const PositiveSet positives(context, out.labels.size[0], pyramid.location_count);
  InstanceState* states = context.allocate_workspace<InstanceState>(polygons.count);
  const Assignment assignment{
      pyramid,  radius, polygons.count, image_index.as<int64_t>(), states, out.labels.as<int64_t>(),
      positives};
  const int64_t instance_block_count = ceil_div<int64_t>(polygons.count, kInstancesPerBlock);
  launch_kernel(context, init_instance_states_kernel, instance_block_count, kInstancesPerBlock * kWarpSize,
                polygons, labels.as<int64_t>(), crowd.as<bool>(), assignment);
  launch_kernel(context, assign_locations_kernel, positives.batch_size * positives.chunk_count, kChunkSize,
                assignment);
  if (ensure_positive)
    launch_kernel(context, assign_unmatched_kernel, instance_block_count, kInstancesPerBlock * kWarpSize,
                  assignment);

  const RayDirections directions(out.distances.size[1]);
  const TargetRows rows{out.valid.as<bool>(),      out.index.as<int64_t>(),   out.instance.as<int64_t>(),
                        out.origins.as<float>(),   out.distances.as<float>(), out.offsets.as<float>(),
                        out.centerness.as<float>()};
  launch_kernel(context, polar_targets_kernel, out.valid.size[0], directions.get_thread_count(), polygons,
                directions, assignment, labels.as<int64_t>(), rows);
}

}  // namespace cpseg::cuda
