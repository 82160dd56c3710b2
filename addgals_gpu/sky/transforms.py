"""Seeded rotations, reflections and shifts of a periodic box, one for each radial zone.

A zone is one box size deep, so no line of sight crosses a point of the periodic box twice in it.
Its transformation depends only on the seed and its index. Zones meet at seams.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from addgals_gpu.backend import HostArray
from addgals_gpu.random import RandomStream
from cpu_fallback.copies import is_between_seams, rotate_vector
from cpu_fallback.simd import kernel


class Zone(NamedTuple):
    """A range of distances in which a box position x lies at ``rotation @ (x - observer)``."""

    near: float
    far: float
    rotation: HostArray  # orthogonal; float64, with values that float32 represents exactly
    observer: HostArray


def _draw_orthogonal_matrix(uniform: HostArray) -> HostArray:
    """Map four `uniform` values to a matrix that is uniformly distributed over O(3)."""
    # A uniform unit quaternion (Shoemake 1992).
    lengths, angles = np.sqrt([uniform[0], 1 - uniform[0]]), 2 * math.pi * uniform[1:3]
    w, x, y, z = (lengths * [np.cos(angles), np.sin(angles)]).ravel()
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    rotation = np.eye(3) + 2 * w * cross + 2 * cross @ cross
    return (rotation if uniform[3] < 0.5 else -rotation).astype(np.float32).astype(np.float64)


class Realization(NamedTuple):
    """The position of the `observer` in the box, and the `seed` of the zones' transformations."""

    observer: HostArray
    seed: int | None = None  # None for plain replication, which is one unbounded zone
    transforms_first_zone: bool = False

    def iter_zones(self, near: float, far: float, box_size: float) -> Iterator[Zone]:
        """Yield the zones that overlap the distances from `near` to `far`, in Mpc/h."""
        if self.seed is None:
            yield Zone(-math.inf, math.inf, np.eye(3), self.observer)
            return
        for index in range(max(math.floor(near / box_size), 0), math.floor(far / box_size) + 1):
            bounds = index * box_size if index else -math.inf, (index + 1) * box_size
            if index or self.transforms_first_zone:
                uniform = RandomStream(self.seed, "zone", index).draw_uniform(np.arange(7))
                observer = self.observer + box_size * uniform[4:]
                yield Zone(*bounds, _draw_orthogonal_matrix(uniform[:4]), observer)
            else:
                yield Zone(*bounds, np.eye(3), self.observer)


@kernel
def _transform_rows(
    vectors: Any, rows: Any, copies: Any, shifts: Any, rotations: Any, out: Any
) -> None:
    for index in range(len(rows)):
        row, copy = rows[index], copies[index]
        out[index, 0], out[index, 1], out[index, 2] = rotate_vector(
            vectors, row, shifts, rotations, copy
        )


@kernel
def _select_rows(anchors: Any, rows: Any, shifts: Any, seams: Any, copy: int) -> Any:
    selected, count = np.empty_like(rows), 0
    for row in rows:
        selected[count] = row
        count += is_between_seams(anchors, row, shifts, seams, copy)
    return selected[:count]


@dataclass(frozen=True, eq=False)
class BoxCopies:
    """Copies of a box, in each of which a position x lies at ``rotation @ (x + shift)``.

    A copy contains the objects whose anchor then lies from its first seam up to its second.
    """

    shifts: HostArray  # (m, 3), in Mpc/h
    rotations: HostArray  # (m, 3, 3)
    seams: HostArray  # (m, 2), in Mpc/h; infinite for plain replication

    @classmethod
    def from_zones(cls, zones: Sequence[Zone], shifts: Sequence[HostArray]) -> "BoxCopies":
        """Return the copies that have each array of `shifts` in its entry of `zones`."""
        counts = np.array([len(rows) for rows in shifts], np.intp)
        return cls(
            np.concatenate([np.empty((0, 3)), *shifts]),
            np.reshape([zone.rotation for zone in zones], (-1, 3, 3)).repeat(counts, axis=0),
            np.reshape([zone[:2] for zone in zones], (-1, 2)).repeat(counts, axis=0),
        )

    @classmethod
    def from_shifts(cls, shifts: HostArray) -> "BoxCopies":
        """Return copies that are only translated, by `shifts`."""
        return cls.from_zones(list(Realization(np.zeros(3)).iter_zones(0, 0, 1)), [shifts])

    def __len__(self) -> int:
        return len(self.shifts)

    def __getitem__(self, rows: slice | HostArray) -> "BoxCopies":
        return BoxCopies(self.shifts[rows], self.rotations[rows], self.seams[rows])

    @property
    def has_seams(self) -> bool:
        """Whether the copies lie in bounded zones. Otherwise they are only translated."""
        return bool(np.isfinite(self.seams[:1]).any())

    def widen_seams(self, margin: float) -> "BoxCopies":
        """Return these copies with each seam moved outward by `margin` Mpc/h."""
        return BoxCopies(self.shifts, self.rotations, self.seams + np.array([-margin, margin]))

    def split_by_zone(self) -> list["BoxCopies"]:
        """Return each run of consecutive copies that lie in one zone."""
        starts = np.flatnonzero(self.seams[1:, 1] != self.seams[:-1, 1]) + 1
        return [self[a:b] for a, b in itertools.pairwise([0, *starts, len(self)])]

    def _transform_vectors(
        self, vectors: HostArray, copies: HostArray | int, rows: HostArray | None, shifts: HostArray
    ) -> HostArray:
        rows = np.arange(len(vectors)) if rows is None else rows
        out, copies = np.empty((len(rows), 3), np.float32), np.broadcast_to(copies, len(rows))
        _transform_rows(vectors, rows, copies, shifts, self.rotations, out)
        return out

    def transform_positions(
        self, position: HostArray, copies: HostArray | int, rows: HostArray | None = None
    ) -> HostArray:
        """Return `rows` of `position` in the lightcone, each in its entry of `copies`."""
        return self._transform_vectors(position, copies, rows, self.shifts)

    def rotate_velocities(
        self, velocity: HostArray, copies: HostArray | int, rows: HostArray | None = None
    ) -> HostArray:
        """Return `rows` of `velocity` on the lightcone's axes, each in its entry of `copies`."""
        if not self.has_seams:
            return velocity if rows is None else velocity.take(rows, axis=0)
        return self._transform_vectors(velocity, copies, rows, np.zeros_like(self.shifts))

    def select_between_seams(self, anchors: HostArray, copy: int, rows: HostArray) -> HostArray:
        """Return those `rows` of the box positions `anchors` that lie in the zone of `copy`."""
        return _select_rows(anchors, rows, self.shifts, self.seams, copy)
