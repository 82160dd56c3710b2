"""The nodes of the spherical geometry, with the interface of `FieldGrid`."""

from functools import cached_property

import numpy as np

from addgals_gpu.backend import Array, Backend, HostArray, to_host
from addgals_gpu.lensing.field_grid import WEIGHT_UNIT
from addgals_gpu.lensing.sphere import SphereGeometry, SpherePotential

_WINDOW_RADIUS = 2.13  # spacings: half the diagonal of a triangular-shaped cloud


class RingGrid:
    """The N rings of `geometry`, of 2 N nodes, and one more beyond each pole, in one flat array."""

    def __init__(self, geometry: SphereGeometry) -> None:
        self._geometry, self._rings = geometry, range(-1, geometry.ring_count + 1)
        self._shape = len(self._rings), 2 * geometry.ring_count
        self.spacing, self.node_count = geometry.spacing, self._shape[0] * self._shape[1]

    def deposit(self, sums: Array, position: Array, weights: Array, backend: Backend) -> None:
        """Add the two columns of `weights` at `position` to the int64 `sums`, in `WEIGHT_UNIT`."""
        arrays = (backend.xp.ascontiguousarray(array, np.float32) for array in (position, weights))
        kernels = backend.load_kernels("rings")
        kernels.deposit_points(*arrays, 1 / WEIGHT_UNIT, sums.reshape(*self._shape, 2))

    @cached_property
    def _solid_angles(self) -> HostArray:
        return self._geometry.compute_solid_angles(self._rings)

    def get_nodes(self, rows: slice) -> tuple[HostArray, HostArray, HostArray]:
        """Return the unit vectors, the window radii and the solid angles of the nodes `rows`."""
        rings, columns = np.divmod(np.arange(*rows.indices(self.node_count)), self._shape[1])
        ra = np.arange(self._shape[1]) * self.spacing
        colatitudes = (np.arange(self._shape[0]) - 0.5) * self.spacing
        sines, z = np.sin(colatitudes)[rings], np.cos(colatitudes)[rings]
        directions = np.column_stack([sines * np.cos(ra)[columns], sines * np.sin(ra)[columns], z])
        radii = np.full(len(rings), _WINDOW_RADIUS * self.spacing)
        return directions, radii, self._solid_angles[rings]

    def solve(self, masses: Array) -> SpherePotential:
        """Return the potential of the nodes' `masses`, transforming only the occupied rings."""
        masses = to_host(masses).reshape(self._shape)
        rows = np.flatnonzero(masses.any(axis=1))
        used = slice(rows[0], rows[-1] + 1) if len(rows) else slice(1, 2)
        return self._geometry.solve(masses[used], self._rings[used])
