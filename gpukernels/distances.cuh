// Squared distances as float32 bits, bit for bit those of cpu_fallback/distances.py, which explains
// the arithmetic. The _rn intrinsics are never fused. A period of zero means open space.
#pragma once
#include "warp.cuh"

struct Point { real x, y, z; };
struct Box {
  Point low, high;
  INLINE Point get_centre() const {
    return {(low.x + high.x) / 2, (low.y + high.y) / 2, (low.z + high.z) / 2};
  }
};
struct Bounds { int near, far; };

// A (3, count) array.
struct Points {
  const real* rows;
  i64 count;
  INLINE Point operator[](i64 i) const { return {rows[i], rows[count + i], rows[2 * count + i]}; }
};

INLINE int sum_squares(float x, float y, float z) {
  return __float_as_int(__fadd_rn(__fadd_rn(__fmul_rn(x, x), __fmul_rn(y, y)), __fmul_rn(z, z)));
}

INLINE float to_distance(int bits) { return __fsqrt_rn(__int_as_float(bits)); }

INLINE real wrap_separation(real a, real b, real period) {
  const real low = min(a, b), high = max(a, b);
  return min(high - low, low - (high - period));
}

INLINE int measure_point(Point a, Point b, real period) {
  if (period == 0) return sum_squares(a.x - b.x, a.y - b.y, a.z - b.z);
  return sum_squares(wrap_separation(a.x, b.x, period), wrap_separation(a.y, b.y, period),
                     wrap_separation(a.z, b.z, period));
}

// The minimum and the negated maximum separation of two intervals.
struct Gaps { real near, far; };

INLINE Gaps measure_gaps(real low, real high, real first, real last, real period) {
  const real after = low - last, before = first - high;
  const Gaps open = {max(max(after, before), (real)0), min(after, before)};
  if (period == 0) return open;
  return {min(open.near, min(first - (high - period), low - (last - period))),
          max(open.far, max((low - period) - last, (first - period) - high))};
}

INLINE Bounds measure_boxes(Box a, Box b, real period) {
  const Gaps x = measure_gaps(a.low.x, a.high.x, b.low.x, b.high.x, period);
  const Gaps y = measure_gaps(a.low.y, a.high.y, b.low.y, b.high.y, period);
  const Gaps z = measure_gaps(a.low.z, a.high.z, b.low.z, b.high.z, period);
  return {sum_squares(x.near, y.near, z.near), sum_squares(x.far, y.far, z.far)};
}

// Returns the bounding box of the boxes of all lanes.
INLINE Box bound_lanes(Box b) {
  return {{warp_min(b.low.x), warp_min(b.low.y), warp_min(b.low.z)},
          {warp_max(b.high.x), warp_max(b.high.y), warp_max(b.high.z)}};
}
