"""Anchors: the points that decide on which side of a lightcone's seam an object lies.

A particle or subhalo inside a host is anchored at the host's centre, so no seam divides a halo.
"""

import functools
from dataclasses import dataclass, replace

import numpy as np

from addgals_gpu.backend import CPU_BACKEND, Array, Backend, HostArray
from addgals_gpu.halos.membership import SphereIndex, compute_separations
from addgals_gpu.simulation import Halos
from cpu_fallback.copies import MAX_ANCHOR_DISTANCE


@dataclass(frozen=True, eq=False)
class HostSpheres:
    """The `position` and `radius` of the host halos in a periodic box, in Mpc/h."""

    position: HostArray
    radius: HostArray
    box_size: float

    @classmethod
    def from_halos(cls, halos: Halos, box_size: float) -> "HostSpheres":
        """Return the hosts among `halos`, with radii of at most `MAX_ANCHOR_DISTANCE`."""
        assert halos.radius is not None
        radius = np.minimum(halos.radius[halos.is_host], min(MAX_ANCHOR_DISTANCE, box_size / 4))
        return cls(halos.position[halos.is_host], radius, box_size)

    def __getitem__(self, rows: HostArray) -> "HostSpheres":
        return replace(self, position=self.position[rows], radius=self.radius[rows])

    def compute_anchors(self, position: Array, backend: Backend = CPU_BACKEND) -> Array:
        """Return the nearest image of the centre of each `position`'s host, or else the position.

        Of several hosts, that of the catalogue's ``halo_id`` counts. Host calls reuse their index.
        """
        anchors, xp = position.copy(), backend.xp
        if not len(self.radius) or not len(position):
            return anchors
        index = _create_index(self, backend) if xp is not np else _get_cpu_index(self)
        hosts = index.find_deepest(position)[0]

        def anchor_chunk(chunk: slice) -> None:
            rows = xp.flatnonzero(hosts[chunk] >= 0)
            centers = index.spheres.take(hosts[chunk].take(rows), axis=0)[:, :3]
            points = position[chunk].take(rows, axis=0)
            offsets = compute_separations(points, centers, self.box_size)
            anchors[chunk][rows] = (points - offsets).astype(anchors.dtype)

        backend.map_chunks(anchor_chunk, len(position), parallel=True)
        return anchors


def _create_index(hosts: HostSpheres, backend: Backend = CPU_BACKEND) -> SphereIndex:
    return SphereIndex(hosts.position, hosts.radius, hosts.box_size, backend)


_get_cpu_index = functools.lru_cache(maxsize=1)(_create_index)
