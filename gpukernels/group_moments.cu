// The moments of friends-of-friends groups, bit for bit as in cpu_fallback/group_moments.py.
//
// The members of a group are consecutive rows, in input order. One thread sums them in that order,
// without fused multiply-add. Their cells are counted by a thread each, in a hash set per group.
#include "warp.cuh"

constexpr int MOMENT_COUNT = 11, CELL_BITS = 21;
constexpr u64 EMPTY_SLOT = ~(u64)0, HASH_MULTIPLIER = 0x9E3779B97F4A7C15ull;

KERNEL count_members(const i64* labels, i64 count, u64* sizes) {
  if (get_thread_index() < count) atomicAdd(sizes + labels[get_thread_index()], (u64)1);
}

// Returns a member's coordinate relative to the nearest image of the group's `first` member.
INLINE double get_offset(const real* position, i64 member, i64 first, int axis, double box_size) {
  const double offset = (double)position[3 * member + axis] - position[3 * first + axis];
  if (fabs(offset) < 0.49 * box_size) return offset;
  return offset - __dmul_rn(box_size, rint(offset / box_size));
}

INLINE double sum_squares(const double* v) {
  return __dmul_rn(v[0], v[0]) + __dmul_rn(v[1], v[1]) + __dmul_rn(v[2], v[2]);
}

// A thread per group. The mean position is stored relative to the first member.
KERNEL sum_moments(const real* position, const i64* starts, const i64* sizes, double box_size,
                   i64 count, const real* velocity, int has_velocity, double* moments) {
  const i64 group = get_thread_index();
  if (group >= count) return;
  const i64 first = starts[group], size = sizes[group];
  double mean[6] = {}, momentum[3] = {}, position_variance = 0, velocity_variance = 0;
  for (i64 member = first; member < first + size; member++)
    for (int axis = 0; axis < 3; axis++) {
      mean[axis] += get_offset(position, member, first, axis, box_size);
      if (has_velocity) mean[3 + axis] += velocity[3 * member + axis];
    }
  double* const out = moments + MOMENT_COUNT * group;
  for (int column = 0; column < 6; column++) out[column] = mean[column] /= size;
  for (i64 member = first; member < first + size; member++) {
    double r[3], v[3];
    for (int axis = 0; axis < 3; axis++) {
      r[axis] = get_offset(position, member, first, axis, box_size) - mean[axis];
      v[axis] = has_velocity ? velocity[3 * member + axis] - mean[3 + axis] : 0;
    }
    position_variance += sum_squares(r);
    velocity_variance += sum_squares(v);
    for (int axis = 0; axis < 3; axis++) {
      const int next = (axis + 1) % 3, last = (axis + 2) % 3;
      momentum[axis] += __dmul_rn(r[next], v[last]) - __dmul_rn(r[last], v[next]);
    }
  }
  out[6] = position_variance / size;
  out[7] = velocity_variance / size;
  out[8] = sqrt(sum_squares(momentum)) / size;
}

// A thread per member. `table` has two empty slots for each.
KERNEL count_cells(const real* position, const i64* starts, const i64* sizes, double box_size,
                   i64 count, const u32* groups, const double* moments, double cell_size,
                   u64* table, u32* cell_counts) {
  const i64 member = get_thread_index();
  if (member >= count) return;
  const i64 group = groups[member], first = starts[group];
  u64 key = 0;
  for (int axis = 0; axis < 3; axis++) {
    const double mean = moments[MOMENT_COUNT * group + axis];
    const double offset = get_offset(position, member, first, axis, box_size) - mean;
    key = key << CELL_BITS | ((i64)floor(offset / cell_size + 0.5) & ((1 << CELL_BITS) - 1));
  }
  const u64 slot_count = 2 * sizes[group];
  for (u64 slot = (key * HASH_MULTIPLIER >> 31) % slot_count;; slot = (slot + 1) % slot_count) {
    const u64 stored = atomicCAS(table + 2 * first + slot, EMPTY_SLOT, key);
    if (stored == EMPTY_SLOT) atomicAdd(cell_counts + group, 1u);
    if (stored == EMPTY_SLOT || stored == key) return;
  }
}

// A thread per member.
KERNEL count_bound(const real* position, const i64* starts, const i64* sizes, double box_size,
                   i64 count, const u32* groups, const double* moments, const real* velocity,
                   double escape_factor, double softening, u32* bound_counts) {
  const i64 member = get_thread_index();
  if (member >= count) return;
  const i64 group = groups[member];
  const double* const mean = moments + MOMENT_COUNT * group;
  double r[3], v[3];
  for (int axis = 0; axis < 3; axis++) {
    r[axis] = get_offset(position, member, starts[group], axis, box_size) - mean[axis];
    v[axis] = velocity[3 * member + axis] - mean[3 + axis];
  }
  const double speed = sum_squares(v), strength = escape_factor * sizes[group];
  if (speed * speed * (sum_squares(r) + __dmul_rn(softening, mean[6])) < strength * strength)
    atomicAdd(bound_counts + group, 1u);
}
