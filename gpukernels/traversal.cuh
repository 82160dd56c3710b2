// One warp traverses the tree of tree.cu depth first, testing the 32 children of a node at once.
#pragma once
#include "distances.cuh"

struct Nodes {
  const real* boxes;
  const i64* levels;
  int depth;

  INLINE i64 count_nodes(int level) const { return levels[level + 1] - levels[level]; }
  INLINE Box get_box(int level, i64 node) const {
    const i64 count = count_nodes(level);
    const Points lows = {boxes + 6 * levels[level], count}, highs = {lows.rows + 3 * count, count};
    return {lows[node], highs[node]};
  }
};

// Returns the number of points under `node` of `level`, in a tree of `point_count` points.
INLINE u32 count_points(i64 point_count, int level, i64 node) {
  const i64 full = (i64)WARP << 5 * level;
  return min(full, point_count - node * full);
}

// Each lane calls intersects(level, node, box) for one child. All lanes then call is_needed(level,
// node) for each node that intersects, and visit_leaf(leaf) for each needed leaf, in ascending
// order. The traversal ends if that returns false, or if is_done() is true in any lane.
template <class Intersects, class IsNeeded, class IsDone, class VisitLeaf>
INLINE void traverse_tree(const Nodes& tree, Intersects intersects, IsNeeded is_needed,
                          IsDone is_done, VisitLeaf visit_leaf) {
  u32 parent = 0;
  u32 postponed = 0;  // lane l stores the nodes of level l that are still to be opened
  for (int level = tree.depth - 1;; level--) {
    const i64 node = parent * WARP + get_lane_index();
    const bool is_hit =
        node < tree.count_nodes(level) && intersects(level, node, tree.get_box(level, node));
    if (__any_sync(ALL_LANES, is_done())) return;
    u32 pending = __ballot_sync(ALL_LANES, is_hit), child;
    for (; level == 0 && pending; pending &= pending - 1) {
      const u32 leaf = parent * WARP + __ffs(pending) - 1;
      if (is_needed(0, leaf) && !visit_leaf(leaf)) return;
    }
    do {
      while (!pending) {
        if (++level == tree.depth) return;
        parent /= WARP;
        pending = __shfl_sync(ALL_LANES, postponed, level);
      }
      child = parent * WARP + __ffs(pending) - 1;
      pending &= pending - 1;
    } while (!is_needed(level, child));
    if (get_lane_index() == level) postponed = pending;
    parent = child;
  }
}

template <class Intersects, class IsDone, class VisitLeaf>
INLINE void traverse_tree(const Nodes& tree, Intersects intersects, IsDone is_done,
                          VisitLeaf visit_leaf) {
  traverse_tree(tree, intersects, [](int, u32) { return true; }, is_done, visit_leaf);
}
