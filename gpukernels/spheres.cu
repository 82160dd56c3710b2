// Points in spheres, bit for bit as in cpu_fallback/spheres.py.
//
// Most candidates are rejected in float32, against a sphere that is enlarged by more than the
// rounding errors. Only the others are measured in float64.
#include "warp.cuh"

template <class T>
INLINE T get_gap(T a, T b, T period) {
  const T direct = max(a - b, b - a);
  return min(direct, period - direct);
}

INLINE double square_gap(double a, double b, double period) {
  const double gap = get_gap(a, b, period);
  return __dmul_rn(gap, gap);
}

INLINE i64 get_cell(double coordinate, double scale) { return (i64)floor(coordinate * scale); }

INLINE u64 wrap_cell(i64 cell, i64 count) { return cell + count * ((cell < 0) - (cell >= count)); }

INLINE u64 get_bucket(const real* point, double scale, u64 x_stride, u64 y_stride, u64 mask) {
  const u64 row = get_cell(point[0], scale) * x_stride + get_cell(point[1], scale) * y_stride;
  return (row + get_cell(point[2], scale)) & mask;
}

INLINE bool is_outside(const float* point, const float* bound, float period) {
  float estimate = 0;
  for (int axis = 0; axis < 3; axis++) {
    const float gap = get_gap(point[axis], bound[axis], period);
    estimate += gap * gap;
  }
  return estimate > bound[3];
}

// A thread per sphere. Counts each bucket's spheres in `offsets`; or, with `is_storing`, stores them
// below `offsets`. `bounds` receives the enlarged spheres.
KERNEL list_spheres(const double* spheres, i64 count, double scale, i64 cells_per_axis, double size,
                    u64 x_stride, u64 y_stride, u64 mask, int is_storing, u64* offsets,
                    int* entries, float* bounds) {
  const i64 index = get_thread_index();
  if (index >= count) return;
  const double* const sphere = spheres + 4 * index;
  const double radius = sqrt(sphere[3]) + 1e-9 * size, bound = radius * (1 + 1e-5) + 2e-6 * size;
  i64 first[3], stop[3];
  for (int axis = 0; axis < 3; axis++) {
    bounds[4 * index + axis] = sphere[axis];
    first[axis] = get_cell(sphere[axis] - radius, scale);
    stop[axis] = get_cell(sphere[axis] + radius, scale) + 1;
    if (cells_per_axis && stop[axis] - first[axis] >= cells_per_axis)
      first[axis] = 0, stop[axis] = cells_per_axis;
  }
  bounds[4 * index + 3] = bound * bound;
  for (i64 x = first[0]; x < stop[0]; x++)
    for (i64 y = first[1]; y < stop[1]; y++)
      for (i64 z = first[2]; z < stop[2]; z++) {
        const u64 cell = wrap_cell(x, cells_per_axis) * x_stride +
                         wrap_cell(y, cells_per_axis) * y_stride + wrap_cell(z, cells_per_axis);
        const u64 offset = atomicAdd(offsets + (cell & mask), is_storing ? ~(u64)0 : (u64)1);
        if (is_storing) entries[offset - 1] = index;
      }
}

// A thread per point. With a `width` of 4, a point has a squared radius that spheres must exceed.
KERNEL find_deepest_spheres(const real* points, i64 count, int width, const float* bounds,
                            const double* spheres, const i64* starts, const int* entries,
                            double scale, double period, u64 x_stride, u64 y_stride, u64 mask,
                            int* indices, float* depths) {
  const i64 index = get_thread_index();
  if (index >= count) return;
  const real* const point = points + width * index;
  const double x = point[0], y = point[1], z = point[2];
  const float rounded[3] = {(float)point[0], (float)point[1], (float)point[2]};
  const float rounded_period = period;
  const u64 bucket = get_bucket(point, scale, x_stride, y_stride, mask);
  const bool is_nested = width == 4;
  int best = -1;
  double min_depth = 1;
  for (i64 entry = starts[bucket]; entry < starts[bucket + 1]; entry++) {
    const int candidate = entries[entry];
    if (is_outside(rounded, bounds + 4 * (i64)candidate, rounded_period)) continue;
    const double* const sphere = spheres + 4 * (i64)candidate;
    if (is_nested && sphere[3] <= point[3]) continue;
    const double squared = square_gap(x, sphere[0], period) + square_gap(y, sphere[1], period) +
                           square_gap(z, sphere[2], period);
    const double depth = squared / sphere[3];
    if (depth < min_depth || (depth == min_depth && (best < 0 ? is_nested : candidate < best)))
      best = candidate, min_depth = depth;
  }
  indices[index] = best;
  depths[index] = min_depth;
}

// A thread per point. The `entries` of each bucket are sorted, and repeated ones are skipped.
KERNEL count_in_shells(const real* points, i64 count, const real* velocity, int has_velocity,
                       const double* potentials, const double* edges, int edge_count,
                       const float* bounds, const double* spheres, const i64* starts,
                       const int* entries, double scale, double period, u64 x_stride, u64 y_stride,
                       u64 mask, u32* counts) {
  const i64 index = get_thread_index();
  if (index >= count) return;
  const real* const point = points + 3 * index;
  const float rounded[3] = {(float)point[0], (float)point[1], (float)point[2]};
  const u64 bucket = get_bucket(point, scale, x_stride, y_stride, mask);
  for (i64 entry = starts[bucket], previous = -1; entry < starts[bucket + 1]; entry++) {
    const i64 candidate = entries[entry];
    if (candidate == previous || is_outside(rounded, bounds + 4 * candidate, period)) continue;
    previous = candidate;
    const double* const sphere = spheres + 4 * candidate;
    const double* const potential = potentials + 6 * candidate;
    double squared = 0, speed = 0, projection = 0;
    for (int axis = 0; axis < 3; axis++) squared += square_gap(point[axis], sphere[axis], period);
    if (squared >= sphere[3]) continue;
    int shell = 0;
    for (int edge = 0; edge < edge_count; edge++) shell += squared >= edges[edge] * sphere[3];
    for (int axis = 0; has_velocity && axis < 3; axis++) {
      const double relative = velocity[3 * index + axis] - potential[axis];
      double offset = point[axis] - sphere[axis];
      if (2 * fabs(offset) > period) offset -= offset > 0 ? period : -period;
      speed += __dmul_rn(relative, relative);
      projection += __dmul_rn(relative, offset);
    }
    const bool is_bound = has_velocity && speed * speed * (squared + potential[4]) < potential[3];
    const double momentum = __dmul_rn(squared, speed) - __dmul_rn(projection, projection);
    const int category = is_bound * (1 + (momentum < potential[5]));
    atomicAdd(counts + 3 * (candidate * (edge_count + 1) + shell) + category, 1u);
  }
}
