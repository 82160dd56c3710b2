"""The inputs of a correction: halo features, and crowding, the weighted counts of neighbours.

The features are those of Forero-Sánchez et al., table 1, and the particle features of the group
finder. For the crowding, halos are sorted into planes of cells, and a few planes are processed at a
time. The sums stay in that order, and each chunk gathers its own. So the large arrays are accessed
in long runs, and may be on disk.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from addgals_gpu import defaults, progress
from addgals_gpu.backend import Backend, HostArray, to_host
from addgals_gpu.correction.compatibility import get_header_value
from addgals_gpu.errors import InputError
from addgals_gpu.halos.properties import GRID_DENSITY_COLUMNS, PARTICLE_COLUMNS
from addgals_gpu.simulation import Halos
from cpu_fallback.crowding import SUM_COUNT, SUM_SCALE, CellGrid

HALO_CHUNK_SIZE = 1 << 20
PARTICLE_FEATURES = tuple(f"log_{column}" for column in PARTICLE_COLUMNS)

_FEATURE_COLUMNS = {
    "log_halo_mass": "mass",
    "log_sigma_v": "disp_v",
    "delta": "delta",
    "log_sigma": "disp",
    "log_r_sph": "size",
    "log_spin_p": "spin",
    "v": "velocity",
} | {f"log_{column}": column for column in GRID_DENSITY_COLUMNS + PARTICLE_COLUMNS}
_PARTICLE_OFFSET = 0.02  # added to a particle feature before the logarithm, since it may be 0
_MAX_VALUE = 1e30  # features are float32
_SEARCH_RADIUS = 8  # in mean spacings of the low-resolution particles
_SLAB_ROW_COUNT = 1 << 21
_MAX_HALOS_PER_CELL = 20_000  # a cell contains about 500 particles on average


def validate_feature_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """Parse `names`, a list or comma-separated text. The mass is always included, and is first."""
    tokens = names.replace(",", " ").split() if isinstance(names, str) else names
    features = tuple(dict.fromkeys(["log_halo_mass", *(str(name).lower() for name in tokens)]))
    if unknown := [name for name in features if name not in _FEATURE_COLUMNS]:
        choices = ", ".join(_FEATURE_COLUMNS)
        raise InputError(f"there is no feature {unknown[0]!r}; the features are {choices}")
    return features


def list_available_features(halos: Halos) -> list[str]:
    """Return the features whose columns `halos` have."""
    columns = {"mass", *halos.properties, *["velocity"] * halos.has_velocities}
    return [name for name, column in _FEATURE_COLUMNS.items() if column in columns]


def choose_features(names: str | Iterable[str], preset: str, halos: Halos) -> tuple[str, ...]:
    """Parse `names`. ``"auto"`` stands for the features of `preset` that `halos` have."""
    if not (isinstance(names, str) and names.lower() == "auto"):
        return validate_feature_names(names)
    if preset == "paper":
        return defaults.CORRECTION_FEATURES
    available = list_available_features(halos)
    return tuple(n for n in defaults.CORRECTION_FEATURES + PARTICLE_FEATURES if n in available)


def require_features(halos: Halos, names: Sequence[str]) -> None:
    """Reject `halos` that lack one of the features `names`."""
    available = list_available_features(halos)
    if missing := [name for name in names if name not in available]:
        column = _FEATURE_COLUMNS[missing[0]]
        option = " --grid-densities" if column in GRID_DENSITY_COLUMNS else ""
        raise InputError(
            f"{halos.source} has no column {column} for the feature {missing[0]}, "
            f"which addgals fof{option} measures; the available features are {', '.join(available)}"
        )


def compute_feature_table(halos: Halos, names: Sequence[str]) -> HostArray:
    """Return the features `names` of `halos`, as a float32 array (halos, features)."""
    require_features(halos, names)
    if halos.is_host is not None and not halos.is_host.all():
        raise InputError(f"{halos.source} contains subhalos, but only hosts can be corrected")
    table = np.empty((len(halos), len(names)), np.float32)
    columns = halos.properties | {"mass": halos.mass}
    for index, name in enumerate(names):
        column, is_log = _FEATURE_COLUMNS[name], name.startswith("log_")
        values = np.linalg.norm(halos.velocity, axis=1) if name == "v" else columns[column]
        if (is_invalid := (np.abs(values) > _MAX_VALUE) | is_log & (values < 0)).any():
            raise InputError(
                f"{halos.source}: the feature {name} is not finite for the halo with ID "
                f"{halos.id[is_invalid][0]}, whose {column} is {values[is_invalid][0]:g}"
            )
        if column in PARTICLE_COLUMNS:
            values = values + _PARTICLE_OFFSET
        if is_log:
            values = np.log10(np.maximum(values, 1 / _MAX_VALUE, dtype=np.float64))
        table[:, index] = values
    return table


@dataclass(frozen=True)
class ChunkedHalos:
    """The halos of a periodic box, which need not fit in memory."""

    schema: Halos  # no rows
    row_count: int
    iter_chunks: Callable[[], Iterable[Halos]]  # every call yields the same chunks
    allocate: Callable[[tuple[int, int], Any], HostArray] = np.empty  # for arrays of `row_count`

    @classmethod
    def from_halos(cls, halos: Halos) -> "ChunkedHalos":
        """Wrap `halos` that are in memory."""
        chunks = [slice(i, i + HALO_CHUNK_SIZE) for i in range(0, len(halos), HALO_CHUNK_SIZE)]
        return cls(halos[:0], len(halos), lambda: (halos[rows] for rows in chunks))


class _PlaneGrid:
    """Cubic cells at least as wide as the search radius, grouped into planes along x."""

    def __init__(self, halos: ChunkedHalos, spacing: float, min_log_mass: float) -> None:
        self.halos, self.radius, self.min_mass = halos, _SEARCH_RADIUS * spacing, 10**min_log_mass
        self.box_size = get_header_value(halos.schema, "box_size")
        max_plane_count = min(np.cbrt(halos.row_count) + 1, 2**14)
        self.plane_count = max(int(min(self.box_size / self.radius, max_plane_count)), 1)
        counts = sum(self._assign_planes(chunk)[1] for chunk in halos.iter_chunks())
        self.starts = np.append(0, np.cumsum(counts))

    def _find_cells(self, x: HostArray) -> HostArray:
        scaled = x.astype(np.float32).astype(np.float64) * (self.plane_count / self.box_size)
        return np.minimum(scaled.astype(np.int64), self.plane_count - 1)

    def _assign_planes(self, chunk: Halos) -> tuple[HostArray, HostArray]:
        """Return the planes of `chunk` and their counts. Light halos go to one extra plane."""
        planes = self._find_cells(chunk.position[:, 0]).astype(np.int16)
        planes[chunk.mass < self.min_mass] = self.plane_count
        return planes, np.bincount(planes, minlength=self.plane_count + 1)

    def iter_slots(self) -> Iterator[tuple[Halos, HostArray]]:
        """Yield each chunk, with the indices of its halos in the order of the planes."""
        next_slots = self.starts[:-1].copy()
        for chunk in self.halos.iter_chunks():
            (planes, counts), slots = self._assign_planes(chunk), np.empty(len(chunk), np.int64)
            offsets = np.repeat(next_slots - np.cumsum(counts) + counts, counts)
            slots[np.argsort(planes, kind="stable")] = offsets + np.arange(len(chunk))
            next_slots += counts
            yield chunk, slots

    def sum_neighbors(self, table: HostArray, planes: range, backend: Backend) -> HostArray:
        """Return the sums of the rows of `table` in `planes`, over those and the adjacent two."""
        size, starts = self.plane_count, self.starts
        loaded = list(dict.fromkeys([*planes, planes.stop % size, (planes.start - 1) % size]))
        rows = np.concatenate([table[starts[plane] : starts[plane + 1]] for plane in loaded])
        cell = np.repeat(np.arange(len(loaded)), np.diff(starts)[loaded])
        cell = (cell * size + self._find_cells(rows[:, 1])) * size + self._find_cells(rows[:, 2])
        counts, order = np.bincount(cell, minlength=len(loaded) * size**2), np.argsort(cell)
        if counts.max() > _MAX_HALOS_PER_CELL:
            raise InputError(
                f"{self.halos.schema.source} has {counts.max():,} halos within "
                f"{self.box_size / size:.3g} Mpc/h of each other: check the units of its positions"
            )
        arrays = rows[order], cell[order], np.append(0, counts.cumsum())
        rows, cell, offsets = map(backend.asarray, arrays)
        cells = CellGrid(rows, cell, offsets, len(loaded), size, self.box_size, self.radius)
        sums = np.empty((len(order), SUM_COUNT), np.float32)
        sums[order] = (
            to_host(backend.load_kernels("crowding").compute_neighbor_sums(cells)) / SUM_SCALE
        )
        sums[:, 3:5] = np.log1p(sums[:, 3:5])
        return sums[: starts[planes.stop] - starts[planes.start]]


def measure_crowding(
    halos: ChunkedHalos, spacing: float, min_log_mass: float, backend: Backend
) -> Iterator[tuple[Halos, HostArray]]:
    """Yield each chunk of `halos` with its `cpu_fallback.crowding` sums, 3 and 4 as log1p.

    Radii are Lagrangian, for the particle `spacing`. Halos below `min_log_mass` get zeros.
    """
    grid = _PlaneGrid(halos, spacing, min_log_mass)
    particle_mass = get_header_value(halos.schema, "particle_mass")
    table, sums = (halos.allocate((halos.row_count, width), np.float32) for width in (5, SUM_COUNT))
    with progress.track_step("Counting neighbours", grid.plane_count) as advance:
        for chunk, slots in grid.iter_slots():
            members = chunk.mass.astype(np.float64) / particle_mass
            radius = spacing * np.cbrt(3 / (4 * math.pi) * members)
            table[slots] = np.column_stack([chunk.position, members, radius])
        step = max(_SLAB_ROW_COUNT * grid.plane_count // halos.row_count, 4)
        for first in range(0, grid.plane_count, step):
            planes = range(first, min(first + step, grid.plane_count))
            rows = slice(grid.starts[first], grid.starts[planes.stop])
            sums[rows] = grid.sum_neighbors(table, planes, backend)
            advance(len(planes))
    sums[grid.starts[-2] :] = 0
    return ((chunk, np.asarray(sums[slots])) for chunk, slots in grid.iter_slots())
