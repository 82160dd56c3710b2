// The distance to the k-th nearest point, with a lane for each query.
//
// A warp takes 32 queries that are consecutive on a Hilbert curve. It estimates their brackets from
// the points around them on the curve and, for a large rank, from the centres of the leaves. One
// scan of the tree then counts each query's distances in a histogram, and a second collects those
// of the result's bin. For a query that is still unsolved, the whole warp streams its points.
//
// A result is accepted only when exact counts put it inside a bracket: estimates affect only time.
#ifndef LAUNCH_BOUNDS
#define LAUNCH_BOUNDS BLOCK, (sizeof(real) == 4 ? 6 : 4)  // with more blocks, registers spill
#endif
#include "lane_selection.cuh"

constexpr int SAMPLE_SIZE = 128;  // of the points on the curve that give a first bracket
constexpr int OCTAVES = 3;        // the width of that bracket
constexpr int CENTRE_RANK = 100;  // from which the leaves' centres narrow it
constexpr int MARGIN = 15;        // their error in leaves, in tenths of their count's cube root
constexpr int SCAN_LANES = 6;     // fewer queries are solved faster one at a time
constexpr int LEAF_LIMIT = 128;   // for a small rank. A longer scan restarts with a lower bracket.

INLINE Bracket build_bracket(float radius, float margin) {
  const float inner = max(radius - margin, 0.f), outer = radius + margin;
  const int high = min(__float_as_int(outer * outer) + 2, INFINITY_BITS - 1);
  return {max(min(__float_as_int(inner * inner), high) - 3, -1), high};
}

// Returns an initial bracket, from a sample of the `rank` points around `curve_index` on the curve.
INLINE Bracket estimate_bracket(const Tree& tree, Point query, i64 curve_index, u32* bins) {
  const i64 first = max(min(curve_index - tree.rank / 2, tree.points.count - tree.rank), 0ll);
  const Point point = tree.points[first + (i64)tree.rank * get_lane_index() / WARP];
  __syncwarp();
  bins[get_lane_index()] = measure_point(point, query, tree.period);
  __syncwarp();
  const float median = to_distance(select_directly(bins, WARP, WARP / 2));
  return build_bracket(median, 0.35f * median);
}

// Returns the result for `query` from global memory, starting from any `bracket`.
INLINE int solve_query(const Tree& tree, Point query, Bracket bracket, u32* bins) {
  const auto stream = [&](Bracket within, auto sink) {
    const real period = tree.select_period({query, query}, within);
    u32 below = 0;
    const u32 in_nodes = traverse_shell(
        tree, {query, query}, within, period,
        [&](int near, int far, u32 count) { return sink.add_node(near, far, count); },
        [&](u32 leaf) {
          const i64 index = (i64)leaf * WARP + get_lane_index();
          if (index < tree.points.count) {
            const int distance = measure_point(tree.points[index], query, period);
            below += distance <= within.low;
            sink.add(distance);
          }
          return true;
        });
    return in_nodes + below;
  };
  for (;;) {
    const int result = select_rank(stream, tree.rank, bracket, bins);
    if (result >= 0) return result;
    bracket = shift_bracket(bracket, result);
  }
}

INLINE Bracket extend_below(int high, int octaves) {
  high = min(max(high, 0), INFINITY_BITS - 1);
  return {max(high - octaves * OCTAVE, -1), high};
}

// Returns an approximate upper bound of the result, from points around `curve_index` on the curve.
INLINE int estimate_upper_bound(const Tree& tree, LaneQuery query, i64 curve_index,
                                WarpMemory& memory) {
  const i64 width = min(max(3ll * tree.rank, (i64)SAMPLE_SIZE), tree.points.count);
  const i64 first = max(min(curve_index - width / 2, tree.points.count - width), 0ll);
  const auto scan_sample = [&](int step, auto sink) {
    for (int row = get_lane_index() * step; row < SAMPLE_SIZE; row += WARP * step)
      broadcast_candidates(tree.points[first + width * row / SAMPLE_SIZE], true, query.point, 0,
                           memory, sink);
    return ScanResult{0, true};
  };
  float mean = 0;
  scan_sample(SAMPLE_SIZE / WARP, [&](int distance) { mean += __int_as_float(distance) / WARP; });
  query.bracket = extend_below(__float_as_int(mean), 5);
  const u32 rank = ((i64)tree.rank * SAMPLE_SIZE + width - 1) / width;
  narrow_bracket(query, true, rank, rank, memory, [&](auto sink) { return scan_sample(1, sink); });
  return query.bracket.high;
}

// Narrows each lane's bracket to the ranks from `first_rank` to `last_rank`, until fewer than
// `min_lanes` have more than `max_size` distances in theirs.
template <bool uses_centres>
INLINE void narrow_brackets(const Tree& tree, LaneQuery& query, u32 first_rank, u32 last_rank,
                            u32 max_size, int min_lanes, WarpMemory& memory) {
  query.size = UNKNOWN;
  for (int round = 0; round < 4; round++) {
    const bool is_active = query.size > max_size;
    if (__popc(__ballot_sync(ALL_LANES, is_active)) < min_lanes) return;
    const int leaf_limit = (LEAF_LIMIT + last_rank / 4) << round;
    const auto scan = [&](auto sink) {
      return scan_tree<uses_centres>(tree, query, is_active, leaf_limit, memory, sink);
    };
    narrow_bracket(query, is_active, first_rank, last_rank, memory, scan);
  }
}

// A thread per query, from `first_query`. `curve_indices` contains each query's
// position among the sorted points.
KERNEL solve_queries(const real* rows, i64 count, const real* boxes, const i64* levels, int depth,
                     real period, u32 rank, const real* query_rows, i64 query_count,
                     const i64* curve_indices, i64 first_query, const i64* order,
                     float* distances) {
  __shared__ WarpMemory block_memory[WARPS];
  WarpMemory& memory = block_memory[get_warp_index()];
  const Tree tree = {{rows, count}, {boxes, levels, depth}, period, rank};
  const Points queries = {query_rows, query_count};
  const i64 first = first_query + get_thread_index() - get_lane_index();
  if (first >= query_count) return;
  const i64 last = min(first + WARP, query_count) - 1, index = min(first + get_lane_index(), last);
  LaneQuery query = {queries[index], {}, 0, UNKNOWN};
  int result = NEARER;

  // Queries that are far apart have no candidates in common.
  const bool is_compact = curve_indices[last] - curve_indices[first] <= 8ll * (rank + WARP);
  if (is_compact) {
    const i64 middle = (curve_indices[first] + curve_indices[last]) / 2;
    const int high = estimate_upper_bound(tree, query, middle, memory);
    query.bracket = extend_below(high, OCTAVES);
    if (rank >= CENTRE_RANK && depth > 1) {
      const float leaves = (float)rank / WARP, margin = 0.1f * MARGIN * cbrtf(leaves);
      const u32 first_rank = max(leaves - margin + 0.5f, 1.f), last_rank = leaves + margin + 1.5f;
      query.bracket = extend_below(high + OCTAVE / 4, 3);
      const u32 max_size = 2 * (last_rank - first_rank) + 4;
      narrow_brackets<true>(tree, query, first_rank, last_rank, max_size, 1, memory);
    }
    narrow_brackets<false>(tree, query, rank, rank, SLOTS, SCAN_LANES, memory);
    const bool is_narrow = query.size <= SLOTS;
    if (__any_sync(ALL_LANES, is_narrow)) {
      const int collected = collect_result(tree, query, is_narrow, memory);
      if (is_narrow) result = collected;
    }
  }

  u32* const bins = memory.slots[0];
  u32 unsolved = __ballot_sync(ALL_LANES, result < 0 && first + get_lane_index() <= last);
  for (; unsolved; unsolved &= unsolved - 1) {
    const int lane = __ffs(unsolved) - 1;
    const Point point = queries[first + lane];
    Bracket bracket = {__shfl_sync(ALL_LANES, query.bracket.low, lane),
                       __shfl_sync(ALL_LANES, query.bracket.high, lane)};
    if (!is_compact || bracket.low >= bracket.high)
      bracket = estimate_bracket(tree, point, curve_indices[first + lane], bins);
    const int solved = solve_query(tree, point, bracket, bins);
    if (get_lane_index() == lane) result = solved;
  }
  if (first + get_lane_index() <= last) distances[order[index]] = to_distance(result);
}
