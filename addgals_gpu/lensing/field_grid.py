"""Nested grids on the stereographic plane of a field, and the matter on their nodes.

The point at the angle θ from the field's centre lies at the radius 2 tan(θ / 2). An angle there is
Ω = 1 / (1 + radius² / 4) times the length on the plane, in every direction.

Level 0 covers the field. Each further level is 4 times as coarse, and contains the matter outside
the previous level, so that distant matter adds few nodes. A level is a row-major array of nodes at
the centres of its cells, with one more node on each side for the assignment window. All levels of
a plane are stored in one flat array.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from addgals_gpu.backend import Array, Backend, HostArray
from addgals_gpu.errors import InputError

REFINEMENT = 4
"""The ratio of the spacings of consecutive levels. The kernels depend on this value."""

WEIGHT_UNIT = 2.0**-24
"""The weight that one integer step of `FieldGrid.deposit` represents."""

MAX_FIELD_RADIUS = math.pi / 2
"""The largest angle between a field's centre and its edge, in radians."""

_MARGIN_CELLS = 20  # around the field: a level's matter is at least 5 of its own cells away
_MAX_SPACING = 0.03  # radians; Ω² is linear across such a cell, to 1e-4
_MAX_MATTER_RADIUS = math.radians(179)  # the antipode is at infinity


def _project_directions(directions: HostArray, axes: HostArray) -> HostArray:
    """Return the stereographic coordinates of unit vectors, with shape (2, n)."""
    local = axes @ directions.T
    return 2 * local[:2] / np.maximum(1 + local[2], 1e-12)


def _fit_axes(directions: HostArray) -> HostArray:
    """Return the x axis, y axis and centre of a small rectangle that contains `directions`."""
    axes = np.eye(3)
    total = directions.sum(axis=0)
    center = total / np.linalg.norm(total) if total.any() else axes[2]
    first = np.cross(axes[np.abs(center).argmin()], center)
    first /= np.linalg.norm(first)
    axes = np.array([first, np.cross(center, first), center])
    points = _project_directions(directions, axes)
    # The extent along each of 180 directions, of which those 90 apart bound a rectangle.
    angles = np.radians(np.arange(180))
    normals = np.column_stack([np.cos(angles), np.sin(angles)])
    sample = points[:, :: points.shape[1] // 20_000 + 1]
    extents = np.ptp(normals @ sample, axis=1)
    best = int((extents[:90] * extents[90:]).argmin())
    rotation = normals[[best, best + 90]]
    points, axes[:2] = rotation @ points, rotation @ axes[:2]
    x, y = (points.min(axis=1) + points.max(axis=1))[:, None] / 2
    (center,) = _invert_projection(x, y, axes)
    first = np.cross(axes[1], center)
    first /= np.linalg.norm(first)
    return np.array([first, np.cross(center, first), center])


def _invert_projection(x: HostArray, y: HostArray, axes: HostArray) -> HostArray:
    """Return the unit vectors of the stereographic coordinates `x` and `y`, with shape (n, 3)."""
    scale = 1 / (1 + (x * x + y * y) / 4)
    return np.column_stack([x * scale, y * scale, 2 * scale - 1]) @ axes


def _integrate_windows(cells: HostArray, weights: Sequence[float]) -> HostArray:
    """Return the nodes of `cells`, each of which gives `weights` to three nodes along axis 0."""
    nodes = np.zeros((len(cells) + 2, cells.shape[1]))
    for offset, weight in enumerate(weights):
        nodes[offset : offset + len(cells)] += weight * cells
    return nodes


@dataclass(frozen=True, eq=False)
class FieldGrid:
    """The nested grids of one field. Create it with `enclose`."""

    axes: HostArray  # rows: the unit vectors of x, y and the centre, right-handed
    spacing: float  # of level 0, in radians at the centre
    half_counts: HostArray  # of each level's cells along x and y: multiples of `REFINEMENT`

    @classmethod
    def enclose(cls, directions: HostArray, margin: float, spacing: float) -> Self:
        """Return the grids for rays within `margin` of the unit vectors `directions`.

        Level 0 has at most the given `spacing`. Both angles are in radians.
        """
        directions = np.asarray(directions, np.float64)
        axes, spacing = _fit_axes(directions), min(spacing, _MAX_SPACING)
        radius = math.acos(np.clip((directions @ axes[2]).min(), -1, 1)) + margin
        if radius > MAX_FIELD_RADIUS:
            raise InputError(
                f"the field geometry requires a field within {math.degrees(MAX_FIELD_RADIUS):g}° "
                f"of its centre, but this one extends to {math.degrees(radius):.0f}°; use the "
                "spherical geometry"
            )
        half_widths = np.abs(_project_directions(directions, axes)).max(axis=1)
        half_widths += margin / math.cos(radius / 2) ** 2
        levels, cell_size = [], spacing
        while True:
            counts = REFINEMENT * np.ceil((half_widths / cell_size + _MARGIN_CELLS) / REFINEMENT)
            levels.append(counts)
            if counts.min() * cell_size >= 2 * math.tan(_MAX_MATTER_RADIUS / 2):
                return cls(axes, spacing, np.array(levels, np.int64))
            cell_size *= REFINEMENT

    @cached_property
    def shapes(self) -> list[tuple[int, int]]:
        """The number of nodes of each level along x and y."""
        return [(2 * x + 2, 2 * y + 2) for x, y in self.half_counts.tolist()]

    @property
    def node_count(self) -> int:
        """The number of nodes of all levels."""
        return self.starts[-1]

    @cached_property
    def starts(self) -> list[int]:
        """The index of each level's first node in the flat array, and then the number of nodes."""
        return list(itertools.accumulate(map(math.prod, self.shapes), initial=0))

    def split_levels(self, values: Array) -> list[Array]:
        """Return a two-dimensional view of each level of the flat array `values`."""
        levels = zip(itertools.pairwise(self.starts), self.shapes, strict=True)
        return [values[start:stop].reshape(shape) for (start, stop), shape in levels]

    def deposit(self, sums: Array, position: Array, weights: Array, backend: Backend) -> None:
        """Add the `weights` of the points at `position` to the int64 `sums`, in `WEIGHT_UNIT`.

        `sums` has a row for each node, and `weights` one for each point, with equally many
        columns. A point is assigned to the finest level that contains it, as a triangular-shaped
        cloud. The sums are integers, so that they do not depend on the order of the points.
        """
        xp, column_count = backend.xp, sums.size // self.node_count
        backend.load_kernels("field").deposit_points(
            xp.ascontiguousarray(position, np.float32),
            xp.ascontiguousarray(weights, np.float32).reshape(len(position), column_count),
            1 / WEIGHT_UNIT,
            backend.asarray(self.axes),
            self.spacing,
            backend.asarray(self.half_counts),
            sums.reshape(self.node_count, column_count),
        )

    def get_nodes(self, rows: slice) -> tuple[HostArray, HostArray, HostArray]:
        """Return the unit vectors, the radii and the solid angles of the nodes `rows`.

        A node's window lies within its radius, in radians. Its solid angle is what `deposit` gives
        for a unit weight per steradian, and so is 0 if a finer level covers the window.
        """
        indices = np.arange(*rows.indices(self.node_count))
        levels = np.searchsorted(self.starts, indices, "right") - 1
        half_x, half_y = self.half_counts[levels].T
        i, j = np.divmod(indices - np.take(self.starts, levels), 2 * half_y + 2)
        cell_sizes = self.spacing * REFINEMENT**levels
        x, y = (i - half_x - 0.5) * cell_sizes, (j - half_y - 0.5) * cell_sizes
        # No direction from the node has a larger Ω than that towards the centre.
        distances, half_diagonals = np.hypot(x, y), 1.5 * math.sqrt(2) * cell_sizes
        radii = 2 * (np.arctan(distances / 2) - np.arctan((distances - half_diagonals) / 2))
        return _invert_projection(x, y, self.axes), radii, self._solid_angles[rows]

    @cached_property
    def _solid_angles(self) -> HostArray:
        result = np.zeros(self.node_count)
        for level, nodes in enumerate(self.split_levels(result)):
            # Points in a cell, and their weights for three nodes: Gauss's rule on coarse levels.
            rule = [(0.5, (1 / 6, 4 / 6, 1 / 6))]
            if level:
                points = 0.5 + np.array([-1, 1]) / math.sqrt(12)
                rule = [(t, ((1 - t) ** 2 / 4, 1 / 4 + t * (1 - t) / 2, t**2 / 4)) for t in points]
            cell_size = self.spacing * REFINEMENT**level
            i, j = (np.arange(-count, count) for count in self.half_counts[level])
            for (x, x_weights), (y, y_weights) in itertools.product(rule, repeat=2):
                squared_radii = np.add.outer((i + x) ** 2, (j + y) ** 2) * cell_size**2
                cells = np.square(cell_size / (1 + squared_radii / 4))
                if level:
                    inner_x, inner_y = self.half_counts[level - 1] / REFINEMENT
                    cells[np.ix_(np.abs(i + x) < inner_x, np.abs(j + y) < inner_y)] = 0
                nodes += _integrate_windows(_integrate_windows(cells, x_weights).T, y_weights).T
        return result
