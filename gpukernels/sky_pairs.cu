// Sum the weights and shears of pairs of unit vectors by chord length, in float64. The fields and
// the sums are those of cpu_fallback/sky_pairs.py, and every pair falls in the same bin as there.
//
// A warp processes a leaf of queries, one per lane, and copies each leaf in range to shared memory.
// The queries' box bounds the bins that each point can reach, and the warp takes one pass for each
// of those bins. Lane b % 32 accumulates bin b, until its bin or the points' region changes.
#undef REAL
#define REAL double
#define LAUNCH_BOUNDS BLOCK, 3  // otherwise the compiler spills registers to fit more blocks
#include "traversal.cuh"

constexpr int TERM_COUNT = 4;
constexpr double MIN_SQUARED_SINE = 1e-30;

struct Source { Point position, real_part, imaginary_part; double weight; };
struct Shear { double tangential, cross; };

INLINE double compute_dot(Point a, Point b) { return a.x * b.x + a.y * b.y + a.z * b.z; }
INLINE double compute_squared_norm(Point a) {
  return __dmul_rn(a.x, a.x) + __dmul_rn(a.y, a.y) + __dmul_rn(a.z, a.z);
}

// Returns the minimum and the maximum squared chord between two boxes.
INLINE Gaps bound_chords(Box a, Box b) {
  const Gaps x = measure_gaps(a.low.x, a.high.x, b.low.x, b.high.x, 0);
  const Gaps y = measure_gaps(a.low.y, a.high.y, b.low.y, b.high.y, 0);
  const Gaps z = measure_gaps(a.low.z, a.high.z, b.low.z, b.high.z, 0);
  return {compute_squared_norm({x.near, y.near, z.near}),
          compute_squared_norm({x.far, y.far, z.far})};
}

INLINE Source load_source(const double* rows, const double* fields, i64 count, i64 index,
                          bool has_shear) {
  Source source = {Points{rows, count}[index], {0, 0, 0}, {0, 0, 0}, fields[index]};
  if (has_shear) {
    source.real_part = Points{fields + count, count}[index];
    source.imaginary_part = Points{fields + 4 * count, count}[index];
  }
  return source;
}

// Returns the weighted components, times the squared sine of the pair's angle.
INLINE Shear project_shear(const Source& source, Point offset) {
  const double a = compute_dot(source.real_part, offset);
  const double b = compute_dot(source.imaginary_part, offset);
  return {b * b - a * a, -2 * a * b};
}

// `result` is (regions, bins, TERM_COUNT). If `shear_count` is 1, the queries have the shears. If
// `is_auto`, the queries are the points, and each pair is taken once.
KERNEL sum_pairs(const double* query_rows, const double* query_fields, i64 query_count,
                 const int* query_regions, const double* rows, const double* fields, i64 count,
                 const int* regions, const double* boxes, const i64* levels, int depth, int is_auto,
                 int shear_count, const double* edges, int bin_count, double* result,
                 i64 first_leaf, i64 last_leaf) {
  __shared__ Source tiles[WARPS][WARP];
  const i64 leaf = first_leaf + get_thread_index() / WARP;
  if (leaf >= last_leaf) return;
  const int lane = get_lane_index(), query_region = query_regions[leaf];
  Source* const tile = tiles[get_warp_index()];
  const Source query =
      load_source(query_rows, query_fields, query_count, leaf * WARP + lane, shear_count > 0);
  const Box bounds = bound_lanes({query.position, query.position});
  const double leaf_weight = warp_sum(query.weight);

  double totals[TERM_COUNT] = {0, 0, 0, 0};
  int lane_bin = -1, point_region = query_region;
  const auto flush_totals = [&] {
    for (int term = 0; term < TERM_COUNT; term++) {
      if (totals[term] == 0) continue;
      const i64 cell = lane_bin * TERM_COUNT + term, cell_count = bin_count * TERM_COUNT;
      atomicAdd(result + query_region * cell_count + cell, totals[term]);
      atomicAdd(result + point_region * cell_count + cell, totals[term]);
      totals[term] = 0;
    }
  };
  const auto intersects = [&](int level, i64 node, Box box) {
    return (!is_auto || node >= leaf >> 5 * level) &&
           bound_chords(box, bounds).near < edges[bin_count];
  };
  traverse_tree({boxes, levels, depth}, intersects, [] { return false; }, [&](u32 other) {
    if (regions[other] != point_region) flush_totals();
    point_region = regions[other];
    __syncwarp();
    tile[lane] = load_source(rows, fields, count, (i64)other * WARP + lane, shear_count == 2);
    __syncwarp();
    const Gaps chords = bound_chords({tile[lane].position, tile[lane].position}, bounds);
    const double nearest = warp_min(chords.near), farthest = warp_max(chords.far);
    const double scale = is_auto && other == leaf ? 0.5 : 1;  // a leaf meets its own pairs twice
    int bin = 0;
    for (int span = bin_count; span > 1; span -= span / 2)
      if (edges[bin + span / 2] <= nearest) bin += span / 2;
    for (; bin < bin_count && edges[bin] <= farthest; bin++) {
      const double low = edges[bin], high = edges[bin + 1];
      const bool is_counted = shear_count == 0 && chords.near >= low && chords.far < high;
      double sums[TERM_COUNT] = {is_counted ? tile[lane].weight * leaf_weight : 0, 0, 0, 0};
      u32 pending = __ballot_sync(ALL_LANES, !is_counted && chords.near < high && chords.far >= low);
      for (; pending; pending &= pending - 1) {
        const Source& point = tile[__ffs(pending) - 1];
        const Point offset = {point.position.x - query.position.x,
                              point.position.y - query.position.y,
                              point.position.z - query.position.z};
        const double squared_chord = compute_squared_norm(offset);
        if (squared_chord < low || squared_chord >= high) continue;
        sums[0] += query.weight * point.weight;
        if (shear_count == 0) continue;
        const double inverse = 1 / max(squared_chord * (1 - squared_chord / 4), MIN_SQUARED_SINE);
        const Shear a = project_shear(query, offset);
        if (shear_count == 1) {
          sums[1] += a.tangential * (inverse * point.weight);
          sums[2] += a.cross * (inverse * point.weight);
          continue;
        }
        const Shear b = project_shear(point, offset);
        sums[1] += a.tangential * b.tangential * (inverse * inverse);
        sums[2] += a.cross * b.cross * (inverse * inverse);
        sums[3] += (a.tangential * b.cross + a.cross * b.tangential) * (inverse * inverse);
      }
      const bool is_owner = lane == bin % WARP;
      if (is_owner && lane_bin != bin) flush_totals(), lane_bin = bin;
      for (int term = 0; term < TERM_COUNT; term++) {
        if (term > 2 * shear_count) continue;
        const double amount = warp_sum(sums[term]);
        if (is_owner) totals[term] += scale * amount;
      }
    }
    return true;
  });
  flush_totals();
}
