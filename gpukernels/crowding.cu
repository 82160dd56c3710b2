// Six weighted counts of each halo's neighbours, bit for bit as in cpu_fallback/crowding.py, which
// defines them: a thread per halo. Products with 2 or 4 are exact, so only the squares could fuse.
// Candidates that are beyond the radius by more than the rounding error are skipped in float32.
#include "warp.cuh"

INLINE double square(double value) { return __dmul_rn(value, value); }

INLINE float estimate_squared_distance(const float* a, const float* b, float period) {
  float squared = 0;
  for (int axis = 0; axis < 3; axis++) {
    const float gap = fabsf(a[axis] - b[axis]), wrapped = min(gap, period - gap);
    squared += wrapped * wrapped;
  }
  return squared;
}

KERNEL compute_neighbor_sums(const float* halos, const i64* cell, const i64* starts, i64 planes,
                             i64 size, double period, double radius, i64 count, double scale,
                             i64* sums) {
  const i64 halo = get_thread_index();
  if (halo >= count) return;
  const float* const a = halos + 5 * halo;
  const i64 i = cell[halo] / (size * size), j = cell[halo] / size % size, k = cell[halo] % size;
  // The estimated distance has an error below 2⁻²⁴ (4 period + 4 radius).
  const float side = period, max_squared = square(radius + 0x1p-20 * (period + radius));
  i64 totals[6] = {};
  for (int step = 0; step < 27; step++) {
    const int di = step / 9, dj = step / 3 % 3, dk = step % 3;
    if (di >= planes || dj >= size || dk >= size) continue;
    const i64 column = (i + di - 1 + planes) % planes * size + (j + dj - 1 + size) % size;
    const i64 cell_index = column * size + (k + dk - 1 + size) % size;
    const i64 stop = starts[cell_index + 1];
    for (i64 neighbor = starts[cell_index];; neighbor++) {
      // Each lane advances to its own next neighbour, so that the lanes share the float64 code.
      while (neighbor < stop &&
             estimate_squared_distance(a, halos + 5 * neighbor, side) > max_squared)
        neighbor++;
      if (neighbor == stop) break;
      const float* const b = halos + 5 * neighbor;
      double squared = 0;
      for (int axis = 0; axis < 3; axis++) {
        const double gap = fabs((double)a[axis] - b[axis]);
        squared += square(min(gap, period - gap));
      }
      if (squared >= square(radius) || neighbor == halo) continue;
      const double near = squared / square(radius), taper = (1 - near) * scale;
      const double fraction = b[3] / ((double)a[3] + b[3]);
      const double x = squared / square((double)a[4] + b[4]);
      if (x < 0.25) {
        const double balance = 4 * fraction * (1 - fraction), similarity = square(square(balance));
        totals[0] += (i64)(similarity * max(1 - x / 0.09, 0.0) * taper);
        totals[1] += (i64)(similarity * (1 - 4 * x) * taper);
        totals[2] += (i64)(max(2 * fraction - 1, 0.0) * (1 - 4 * x) * taper);
        if (b[3] > a[3] || (b[3] == a[3] && b[0] > a[0]))
          totals[5] += (i64)(balance * max(1 - x / 0.16, 0.0) * taper);
      }
      totals[3] += (i64)(fraction * max(1 - 4 * near, 0.0) * scale);
      totals[4] += (i64)(fraction * taper);
    }
  }
  for (int sum = 0; sum < 6; sum++) sums[6 * halo + sum] = totals[sum];
}
