// The forces of an N-body simulation, as cpu_fallback/gravity.py defines them. Lengths are cells.
#include "traversal.cuh"

// A thread per particle: a kick by the cloud-in-cell gradient of `potential`, and a drift.
KERNEL move_particles(const float* potential, int size, float* position, float* momentum,
                      i64 count, float kick, float drift) {
  const i64 row = get_thread_index();
  if (row >= count) return;
  float* const point = position + 3 * row;
  const auto read_node = [&](int x, int y, int z) {
    const auto wrap = [=](int node) { return node + size * ((node < 0) - (node >= size)); };
    return potential[((i64)wrap(x) * size + wrap(y)) * size + wrap(z)];
  };
  float gradient[3] = {};
  for (int corner = 0; corner < 8; corner++) {
    const int x = (int)point[0] + corner / 4, y = (int)point[1] + corner / 2 % 2;
    const int z = (int)point[2] + corner % 2;
    const float weight =
        (1 - fabsf(point[0] - x)) * (1 - fabsf(point[1] - y)) * (1 - fabsf(point[2] - z)) / 2;
    gradient[0] += weight * (read_node(x + 1, y, z) - read_node(x - 1, y, z));
    gradient[1] += weight * (read_node(x, y + 1, z) - read_node(x, y - 1, z));
    gradient[2] += weight * (read_node(x, y, z + 1) - read_node(x, y, z - 1));
  }
#pragma unroll
  for (int axis = 0; axis < 3; axis++) {
    float moved = point[axis] + drift * (momentum[3 * row + axis] += kick * gradient[axis]);
    moved -= size * floorf(moved / size);
    point[axis] = 0 <= moved && moved < size ? moved : 0;
  }
}

// A warp per leaf. `centres` is (3, number of leaves).
KERNEL average_leaves(const float* rows, i64 count, float* centres) {
  const i64 index = get_thread_index(), leaf = index / WARP, leaf_count = (count + WARP - 1) / WARP;
  if (leaf >= leaf_count) return;
  for (int axis = 0; axis < 3; axis++) {
    const float* const values = rows + axis * count;
    const float origin = values[leaf * WARP];
    const float sum = warp_sum(index < count ? values[index] - origin : 0);
    if (get_lane_index() == 0)
      centres[axis * leaf_count + leaf] = origin + sum / min(count - leaf * WARP, (i64)WARP);
  }
}

struct alignas(16) Source { float x, y, z, mass; };

// A thread per sorted point. A leaf is one mass if its squared diagonal is below `opening` times
// its squared distance from the warp's points.
KERNEL sum_short_range(const float* rows, i64 count, const float* boxes, const i64* levels,
                       int depth, const float* centres, float period, float cutoff,
                       float softening, float opening, const i64* order, float* forces) {
  __shared__ Source block_sources[WARPS][WARP];
  Source* const sources = block_sources[get_warp_index()];
  if (get_thread_index() - get_lane_index() >= count) return;
  const Points points = {rows, count};
  const Point target = points[min(get_thread_index(), count - 1)];
  const Box box = bound_lanes({target, target});
  const float limit = cutoff * cutoff, scale = 1 / limit, cloud = scale / cutoff / 8;
  const float low_gap = min(min(box.low.x, box.low.y), box.low.z);
  const float high_gap = period - max(max(box.high.x, box.high.y), box.high.z);
  const float near_period = min(low_gap, high_gap) < cutoff ? period : 0;
  const auto measure_gap = [&](Box other) {
    return __int_as_float(measure_boxes(other, box, near_period).near);
  };

  Point force = {0, 0, 0};
  const auto add_sources = [&](Point point, float mass, bool is_source) {
    const u32 lanes = __ballot_sync(ALL_LANES, is_source);
    if (is_source)
      sources[__popc(lanes & ((1u << get_lane_index()) - 1))] = {point.x, point.y, point.z, mass};
    __syncwarp();
    const auto sum_all = [&](auto wrap) {
#pragma unroll 4
      for (int index = 0; index < __popc(lanes); index++) {
        const Source source = sources[index];
        const float x = wrap(source.x - target.x), y = wrap(source.y - target.y);
        const float z = wrap(source.z - target.z), squared = x * x + y * y + z * z;
        const float u = squared * scale, inverse = rsqrtf(squared + softening * softening);
        float factor = inverse * inverse * inverse - cloud * (35 + u * (15 * u - 42));
        factor = u < 1 ? factor * source.mass : 0;
        force = {force.x + factor * x, force.y + factor * y, force.z + factor * z};
      }
    };
    if (near_period == 0) sum_all([](float offset) { return offset; });
    else sum_all([=](float offset) { return offset - period * rintf(offset * (1 / period)); });
    __syncwarp();
  };

  const Nodes nodes = {boxes, levels, depth};
  const i64 leaf_count = nodes.count_nodes(0);
  const auto visit_leaves = [&](u32 parent) {
    const i64 first = (i64)parent * WARP, leaf = min(first + get_lane_index(), leaf_count - 1);
    const Box other = nodes.get_box(0, leaf);
    const float gap = measure_gap(other);
    const bool is_near = leaf == first + get_lane_index() && gap < limit;
    const bool is_small = __int_as_float(measure_point(other.low, other.high, 0)) < opening * gap;
    const float mass = min(count - leaf * WARP, (i64)WARP);
    add_sources(Points{centres, leaf_count}[leaf], mass, is_near && is_small);
    for (u32 open = __ballot_sync(ALL_LANES, is_near && !is_small); open; open &= open - 1) {
      const i64 index = (first + __ffs(open) - 1) * WARP + get_lane_index();
      const Point point = points[min(index, count - 1)];
      add_sources(point, 1, index < count && measure_gap({point, point}) < limit);
    }
    return true;
  };
  const auto intersects = [&](int, i64, Box other) { return measure_gap(other) < limit; };
  const Nodes upper_levels = {boxes, levels + 1, depth - 1};
  if (depth == 1) visit_leaves(0);
  else traverse_tree(upper_levels, intersects, [] { return false; }, visit_leaves);
  if (get_thread_index() >= count) return;
  float* const out = forces + 3 * order[get_thread_index()];
  out[0] = force.x, out[1] = force.y, out[2] = force.z;
}
