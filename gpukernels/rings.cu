// Deposit matter on the rings of a sphere, as in cpu_fallback/rings.py: a thread per point.
#include "warp.cuh"

constexpr double PI = 3.141592653589793;

// The weight of the node `step` (0 to 2) for a point at the fraction `t` of its cell.
INLINE float compute_weight(float t, int step) {
  const float u = 1 - t;
  return step == 0 ? 0.5f * u * u : step == 1 ? 0.5f + t * u : 0.5f * t * t;
}

KERNEL deposit_points(const float* position, const float* weights, i64 count, float scale,
                      int ring_count, i64* sums) {
  const i64 point = get_thread_index();
  if (point >= count) return;
  const double x = position[3 * point], y = position[3 * point + 1], z = position[3 * point + 2];
  const double row = min(atan2(sqrt(x * x + y * y), z) * (ring_count / PI), ring_count - 1e-6);
  const double column = atan2(y, x) * (ring_count / PI) + (2 * ring_count - 0.5);
  const int first_row = (int)row, first_column = (int)column, column_count = 2 * ring_count;
  const float row_fraction = row - first_row, column_fraction = column - first_column;
  const float lower = weights[2 * point] * scale, upper = weights[2 * point + 1] * scale;
#pragma unroll
  for (int a = 0; a < 3; a++) {
#pragma unroll
    for (int b = 0; b < 3; b++) {
      const i64 node = (i64)(first_row + a) * column_count + (first_column + b) % column_count;
      const float fraction = compute_weight(row_fraction, a) * compute_weight(column_fraction, b);
      atomicAdd((u64*)sums + 2 * node, (u64)(lower * fraction + 0.5f));
      atomicAdd((u64*)sums + 2 * node + 1, (u64)(upper * fraction + 0.5f));
    }
  }
}
