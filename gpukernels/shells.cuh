// Find the leaves whose distance from some queries may lie in a bracket, and count nearer points.
#pragma once
#include "selection.cuh"
#include "traversal.cuh"

struct Tree {
  Points points;
  Nodes nodes;
  real period;
  u32 rank;

  // Returns the period, or zero if `bracket` reaches no boundary, so that open distances are equal.
  INLINE real select_period(Box queries, Bracket bracket) const {
    const real low_gap = min(min(queries.low.x, queries.low.y), queries.low.z);
    const real high_gap = period - max(max(queries.high.x, queries.high.y), queries.high.z);
    return min(low_gap, high_gap) <= 1.001f * to_distance(bracket.high) ? period : 0;
  }
};

// Each lane calls accept_node(near, far, count) for its nodes that intersect `bracket`. Rejected
// leaves go to visit_leaf, as in traverse_tree(). Returns this lane's count of the points in nodes
// below the bracket, and stops early once that count reaches the tree's rank.
template <class AcceptNode, class VisitLeaf>
INLINE u32 traverse_shell(const Tree& tree, Box queries, Bracket bracket, real period,
                          AcceptNode accept_node, VisitLeaf visit_leaf) {
  u32 below = 0;
  const auto intersects = [&](int level, i64 node, Box box) {
    const Bounds bounds = measure_boxes(box, queries, period);
    const u32 count = count_points(tree.points.count, level, node);
    if (bounds.far > bracket.low)
      return bounds.near <= bracket.high && !accept_node(bounds.near, bounds.far, count);
    below += count;
    return false;
  };
  traverse_tree(tree.nodes, intersects, [&] { return below >= tree.rank; }, visit_leaf);
  return below;
}
