// Each lane of a warp narrows the bracket of its own query, while the warp loads every candidate
// point once for all 32 of them. Distances and brackets are those of selection.cuh.
#pragma once
#include "shells.cuh"

constexpr int SLOTS = 32;        // for each lane: the bins of a histogram, or collected distances
constexpr int OCTAVE = 1 << 23;  // a factor of two in the squared distance
constexpr u32 UNKNOWN = ~0u;

struct alignas(16) Candidate { Point point; };

struct WarpMemory {
  Candidate candidates[WARP];
  u32 slots[SLOTS][WARP];  // a column for each lane, so that there are no bank conflicts
};

struct ScanResult {
  u32 below;  // the count of points below the bracket that were not passed to the sink
  bool is_complete;
};

struct LaneQuery {
  Point point;
  Bracket bracket;
  u32 below, size;  // the counts below and inside the bracket, unless size is UNKNOWN
};

// Calls sink(distance) in every lane, for the `candidate` of each lane in which `is_kept` is true.
// The sink also receives up to three infinite distances.
template <class Sink>
INLINE void broadcast_candidates(Point candidate, bool is_kept, Point query, real period,
                                 WarpMemory& memory, Sink sink) {
  const u32 lanes = __ballot_sync(ALL_LANES, is_kept), lower_lanes = (1u << get_lane_index()) - 1;
  const int count = __popc(lanes), kept_before = __popc(lanes & lower_lanes);
  if (!is_kept) candidate.x = __int_as_float(INFINITY_BITS);
  __syncwarp();
  memory.candidates[is_kept ? kept_before : count + get_lane_index() - kept_before] = {candidate};
  __syncwarp();
  const auto measure_all = [&](real known_period) {
    for (int first = 0; first < count; first += 4) {
      int distances[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const Candidate other = memory.candidates[first + i];
        distances[i] = measure_point(other.point, query, known_period);
      }
#pragma unroll
      for (int i = 0; i < 4; i++) sink(distances[i]);
    }
  };
  if (period == 0) measure_all(0);
  else measure_all(period);
}

// Passes to `sink` each distance that may lie in the bracket of a lane that `is_active`. The scan
// ends after over `leaf_limit` leaves. With `uses_centres`, the points are the leaves' centres.
template <bool uses_centres, class Sink>
INLINE ScanResult scan_tree(const Tree& tree, const LaneQuery& query, bool is_active,
                            int leaf_limit, WarpMemory& memory, Sink sink) {
  const Nodes nodes = {tree.nodes.boxes, tree.nodes.levels + uses_centres,
                       tree.nodes.depth - uses_centres};
  const i64 point_count = uses_centres ? tree.nodes.levels[1] : tree.points.count;
  const real huge = __int_as_float(INFINITY_BITS);
  const Box box = bound_lanes(is_active ? Box{query.point, query.point}
                                        : Box{{huge, huge, huge}, {-huge, -huge, -huge}});
  const Bracket hull = {warp_min(is_active ? query.bracket.low : INFINITY_BITS),
                        warp_max(is_active ? query.bracket.high : -1)};
  const real period = tree.select_period(box, hull);
  u32 below_all = 0, below = 0;
  const auto intersects = [&](int level, i64 node, Box node_box) {
    const Bounds bounds = measure_boxes(node_box, box, period);
    if (bounds.far > hull.low) return bounds.near <= hull.high;
    below_all += count_points(point_count, level, node);
    return false;
  };
  const auto is_needed = [&](int level, u32 node) {
    const Box own = {query.point, query.point};
    const Bounds bounds = measure_boxes(nodes.get_box(level, node), own, period);
    const bool is_below = bounds.far <= query.bracket.low;
    const bool is_cut = !is_below && bounds.near <= query.bracket.high;
    if (__any_sync(ALL_LANES, is_active && is_cut)) return true;
    if (is_below) below += count_points(point_count, level, node);
    return false;
  };
  traverse_tree(nodes, intersects, is_needed, [] { return false; }, [&](u32 leaf) {
    const i64 index = (i64)leaf * WARP + get_lane_index(), valid = min(index, point_count - 1);
    const Point point =
        uses_centres ? tree.nodes.get_box(0, valid).get_centre() : tree.points[valid];
    const Bounds bounds = measure_boxes({point, point}, box, period);
    below_all += index == valid && bounds.far <= hull.low;
    const bool is_kept = index == valid && bounds.far > hull.low && bounds.near <= hull.high;
    broadcast_candidates(point, is_kept, query.point, period, memory, sink);
    return --leaf_limit >= 0;
  });
  return {below + warp_sum(below_all), leaf_limit >= 0};
}

// Returns a bracket that adjoins `bracket` and has twice its width, on the side of a `miss`.
INLINE Bracket shift_bracket(Bracket bracket, int miss) {
  const i64 span = 2ll * (bracket.high - bracket.low);
  if (miss == NEARER) return {(int)max(bracket.low - span, -1ll), bracket.low};
  return {bracket.high, (int)min(bracket.high + span, INFINITY_BITS - 1ll)};
}

// Narrows the bracket of each lane that `is_active` to the histogram bins of the ranks from
// `first_rank` to `last_rank`, or shifts it towards them. scan(sink) is like scan_tree().
template <class Scan>
INLINE void narrow_bracket(LaneQuery& query, bool is_active, u32 first_rank, u32 last_rank,
                           WarpMemory& memory, Scan scan) {
  if (is_active) {  // the scale must fit 32 bits
    query.bracket.low = max(min(query.bracket.low, query.bracket.high - 2 * SLOTS), -1);
    query.bracket.high = max(query.bracket.high, query.bracket.low + 2 * SLOTS);
  }
  const int start = query.bracket.low + 1;
  const u32 span = is_active ? query.bracket.high - query.bracket.low : 0;
  const u32 scale = ((u64)SLOTS << 32) / max(span, 2u * SLOTS);
  u32* const bins = &memory.slots[0][get_lane_index()];
#pragma unroll
  for (int bin = 0; bin < SLOTS; bin++) bins[bin * WARP] = 0;
  u32 below = 0;
  const ScanResult scanned = scan([&](int distance) {
    const u32 offset = distance - start;
    below += offset >> 31;
    if (offset < span) atomicAdd(bins + __umulhi(offset, scale) * WARP, 1u);
  });
  if (!is_active) return;

  below += scanned.below;
  u32 total = below, before = below, through = UNKNOWN;
  int first_bin = 0, end_bin = 1;
#pragma unroll 8
  for (int bin = 0; bin < SLOTS; bin++) {
    total += bins[bin * WARP];
    if (total < first_rank) first_bin++, before = total;
    if (total < last_rank) end_bin++;
    else through = min(through, total);
  }
  const auto get_edge = [&](u64 bin) {
    return start - 1 + (int)min(((bin << 32) + scale - 1) / scale, (u64)span);
  };
  query.size = UNKNOWN;
  if (below >= last_rank) {
    query.bracket = shift_bracket(query.bracket, NEARER);
  } else if (!scanned.is_complete) {  // partial counts still give an upper bound
    query.bracket.high = get_edge(end_bin);
  } else if (total < first_rank) {
    query.bracket = shift_bracket(query.bracket, FARTHER);
  } else {
    query.bracket = {get_edge(first_bin), get_edge(end_bin)};
    query.below = before, query.size = min(through, total) - before;
  }
}

// Returns the distance of rank `tree.rank` in each lane that `is_active`, whose bracket must
// contain that distance among at most SLOTS.
INLINE int collect_result(const Tree& tree, const LaneQuery& query, bool is_active,
                          WarpMemory& memory) {
  u32* const values = &memory.slots[0][get_lane_index()];
  const Bracket bracket = is_active ? query.bracket : Bracket{0, 0};
  int end = 0;
  scan_tree<false>(tree, query, is_active, INFINITY_BITS, memory, [&](int distance) {
    if (bracket.contains(distance)) values[end] = distance, end += WARP;
  });
  u32 result = 0;
  for (int slot = 0; slot < end; slot += WARP) {
    const u32 value = values[slot];
    u32 smaller_count = query.below;
    for (int other = 0; other < end; other += WARP) smaller_count += values[other] < value;
    if (smaller_count < tree.rank) result = max(result, value);
  }
  return result;
}
