"""Find the halo that contains a point, and which halos are hosts."""

import math

import numpy as np

from addgals_gpu.arrays import get_value_range
from addgals_gpu.backend import CPU_BACKEND, Array, Backend, HostArray, get_array_module, to_host
from addgals_gpu.simulation import Halos
from cpu_fallback.spheres import CellGrid


def compute_separations(a: Array, b: Array, box_size: float | None) -> Array:
    """Return the vectors from `b` to `a`, using the nearest periodic image in `box_size`."""
    offsets = a.astype(np.float64) - b
    if box_size is None:
        return offsets
    return offsets - box_size * get_array_module(offsets).floor(offsets / box_size + 0.5)


def find_hosts(position: HostArray, radius: HostArray, box_size: float | None) -> HostArray:
    """Return a mask of the halos whose centre is in no larger halo, as Rockstar's find_parents."""
    index = SphereIndex(position, radius, box_size, CPU_BACKEND)
    return index.find_deepest(index.spheres)[0] < 0


class SphereIndex:
    """A hashed grid of spheres, in a periodic box or in open space, for point-in-sphere queries.

    The default `cell_size` is three times the radius of the spheres' mean volume.
    """

    def __init__(
        self,
        centers: HostArray,
        radii: HostArray,
        box_size: float | None,
        backend: Backend,
        cell_size: float | None = None,
    ) -> None:
        xp = backend.xp
        self.spheres = spheres = xp.empty((len(radii), 4), np.float64)
        """The centre and the squared radius of each sphere, on the backend."""
        spheres[:, :3], spheres[:, 3] = backend.asarray(centers), backend.asarray(radii)
        squares = spheres[:, 3] * spheres[:, 3]
        mean_volume = float((squares * spheres[:, 3]).sum()) / max(len(radii), 1)
        spheres[:, 3] = xp.maximum(squares, 1e-60)
        size = box_size or max(1.0, *map(abs, get_value_range(centers)))
        width = max(cell_size or 3 * math.cbrt(mean_volume), 1e-6 * size)
        cells_per_axis = max(int(size / width), 1) if box_size else 0
        # Slightly under an integer number of cells, so that no position rounds into an extra cell.
        scale = cells_per_axis / size * (1 - 1e-15) if box_size else 1 / width
        mask = (4 << len(radii).bit_length()) - 1
        if cell_size:  # a bucket for each cell that the spheres can overlap
            cell_counts = np.minimum(1 + 2 * scale * radii, cells_per_axis or np.inf) ** 3
            mask = (1 << int(cell_counts.sum()).bit_length()) - 1
        grid = CellGrid(scale, float(box_size or np.inf), cells_per_axis, float(size), mask)
        self._backend, self._kernels = backend, backend.load_kernels("spheres")
        self.lists = self._kernels.build_cell_lists(spheres, grid)

    def find_deepest(self, points: Array) -> tuple[Array, Array]:
        """Return the sphere that contains each of `points`, or -1, and (distance / radius)², or 1.

        If several spheres contain a point, the one with the smallest distance / radius is returned.
        If `points` are themselves `spheres`, only larger spheres count.
        """
        points = self._backend.xp.ascontiguousarray(self._backend.asarray(points))
        return self._kernels.find_deepest_spheres(points, self.lists)


def compute_membership_columns(
    position: HostArray,
    hosts: Halos,
    host_rows: HostArray,
    backend: Backend,
    index: SphereIndex | None = None,
) -> dict[str, HostArray]:
    """Return a catalogue's ``halo_`` columns. `host_rows` is the row of a central's host, or -1.

    `index` is that of `hosts` on `backend`, if the caller has built it already.
    """
    assert hosts.radius is not None
    if len(hosts) == 0:
        rows, distance = host_rows, np.full(len(position), -1, np.float32)
    else:
        index = index or SphereIndex(hosts.position, hosts.radius, hosts.box_size, backend)
        xp, points = backend.xp, backend.asarray(position)
        device_rows = backend.asarray(host_rows.astype(np.int32))
        device_rows = xp.where(device_rows < 0, index.find_deepest(points)[0], device_rows)
        distances = xp.empty(len(position), np.float32)

        def measure_chunk(chunk: slice) -> None:
            centers = index.spheres.take(device_rows[chunk], axis=0)[:, :3]
            x, y, z = compute_separations(points[chunk], centers, hosts.box_size).T
            distances[chunk] = xp.where(device_rows[chunk] < 0, -1, xp.sqrt(x * x + y * y + z * z))

        backend.map_chunks(measure_chunk, len(position), parallel=True)
        rows, distance = to_host(device_rows), to_host(distances)
    return {
        "halo_id": np.append(hosts.id, -1)[rows],
        "halo_mass": np.append(hosts.mass, 0)[rows],
        "halo_radius": np.append(hosts.radius, 0).astype(np.float32)[rows],
        "halo_distance": distance,
    }
