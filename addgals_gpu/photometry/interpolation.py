"""Trilinear interpolation of many functions on one regular grid, with the kernel of the fluxes."""

from collections.abc import Sequence

import numpy as np

from addgals_gpu.backend import Array, Backend, HostArray
from cpu_fallback.fluxes import BANDS_PER_TABLE

_EDGE_MARGIN = 0.002  # of a cell; it exceeds the rounding of a float32 position in the table


class GridInterpolator:
    """Interpolates `values` of shape (functions, x, y, z), given at three evenly spaced `axes`.

    The kernel sums weighted templates between two nodes. Here the templates are the four corners
    of a cell in x and y, and the nodes run along z through one such cell after another.
    """

    def __init__(self, axes: Sequence[HostArray], values: HostArray, backend: Backend) -> None:
        self._axes, self._backend, self._function_count = axes, backend, len(values)
        padded = np.pad(values, [(0, -len(values) % BANDS_PER_TABLE), (0, 0), (0, 0), (0, 0)])
        groups = padded.reshape(-1, BANDS_PER_TABLE, *values.shape[1:]).astype(np.float32)
        corners = np.lib.stride_tricks.sliding_window_view(groups, (2, 2), axis=(2, 3))
        tables = np.moveaxis(corners, 1, -1).reshape(len(groups), -1, 4, BANDS_PER_TABLE)
        self._tables = backend.asarray(np.ascontiguousarray(tables))

    def _locate_values(self, axis_index: int, values: Array) -> Array:
        """Return the fractional node index of each of `values`, within the grid."""
        axis = self._axes[axis_index]
        nodes = (values - np.float32(axis[0])) * np.float32(1 / (axis[1] - axis[0]))
        return self._backend.xp.clip(nodes, np.float32(0), np.float32(len(axis) - 1 - _EDGE_MARGIN))

    def interpolate_values(self, x: Array, y: Array, z: Array) -> Array:
        """Return float32 (functions, rows) at float32 coordinates, which must not be NaN.

        Beyond the grid, the functions are constant.
        """
        xp, kernels = self._backend.xp, self._backend.load_kernels("fluxes")
        x, y, z = (self._locate_values(*pair) for pair in enumerate((x, y, z)))
        x_cell, y_cell = xp.floor(x), xp.floor(y)
        x, y = x - x_cell, y - y_cell
        weights = xp.stack([(1 - x) * (1 - y), (1 - x) * y, x * (1 - y), x * y], axis=1)
        positions = (x_cell * (len(self._axes[1]) - 1) + y_cell) * len(self._axes[2]) + z
        result = xp.empty((self._function_count, len(z)), np.float32)
        for group in range(len(self._tables)):
            rows = result[group * BANDS_PER_TABLE : (group + 1) * BANDS_PER_TABLE]
            kernels.interpolate_fluxes(self._tables[group], positions, weights, rows)
        return result
