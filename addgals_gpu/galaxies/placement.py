"""Pass two: draw a tile's galaxies, match them to its particles, and build their columns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from addgals_gpu.arrays import argsort_stable, wrap_positions
from addgals_gpu.backend import Array, Backend, HostArray, to_host
from addgals_gpu.galaxies.config import PopulateConfig
from addgals_gpu.halos.membership import compute_membership_columns
from addgals_gpu.model.particle_classes import combine_classes
from addgals_gpu.random import RandomStream
from addgals_gpu.simulation import Halos, ParticleChunk
from addgals_gpu.tiling.partition import TiledParticles

ROW_BYTES = 81
"""The size of a row of a box's catalogue in single precision."""

_MAX_SPARSE_FRACTION = 0.2  # galaxies per particle up to which `place_by_class` is faster


class DrawnGalaxies(NamedTuple):
    """Galaxies that are not yet matched to particles, brightest first."""

    magnitude: Array
    key: Array


class Candidates(NamedTuple):
    """The particles to which galaxies can be matched."""

    key: Array  # R_delta, or uint16 classes
    r_delta: Array
    tie_hash: Array


class Centrals(NamedTuple):
    """The central galaxies that are within the magnitude limits."""

    host_rows: HostArray
    magnitude: HostArray
    r_delta: HostArray


class PlacedGalaxies(NamedTuple):
    """Non-central galaxies that are matched to particles."""

    rows: HostArray  # of their particles
    magnitude: HostArray
    r_delta: HostArray
    is_close_match: HostArray


def compute_classes(read_column: Callable[[str], Array], r_delta: Array, backend: Backend) -> Array:
    """Return a tile's classes, from its `r_delta` and the other columns of pass one."""
    mean_r_delta = float(read_column("mean_r_delta")[0])
    return combine_classes(read_column("surroundings"), r_delta, mean_r_delta, backend)


def find_used_bins(counts: HostArray) -> HostArray:
    """Return the key bins in which `counts` has galaxies, and the last. Most classes have none."""
    return np.flatnonzero(np.append(counts.max(axis=0)[:-1] > 0, True))


def draw_galaxies(
    counts: HostArray,
    mag_edges: HostArray,
    key_edges: HostArray,
    galaxy_count: int,
    seed: int,
    backend: Backend,
    stream_index: int = 0,
) -> DrawnGalaxies:
    """Draw `galaxy_count` galaxies from `counts` by magnitude and key, uniformly within a cell.

    The table is summed on the host, and all other steps are single rounded operations, so that
    both backends give the same bits.
    """
    xp = backend.xp
    key_bins = find_used_bins(counts)
    counters, cumulative = xp.arange(galaxy_count), np.cumsum(counts.take(key_bins, axis=1))
    # Sorted draws come out in order of magnitude bin, and read the table sequentially.
    draws = xp.sort(RandomStream(seed, "cell", stream_index).draw_uniform(counters)) * float(
        cumulative[-1]
    )
    cells = xp.searchsorted(backend.asarray(cumulative[:-1]), draws, side="right")

    def draw_in_bins(edges: HostArray, bins: Array, purpose: str) -> Array:
        starts, widths = backend.asarray(edges)[bins], backend.asarray(np.diff(edges))[bins]
        return starts + widths * RandomStream(seed, purpose, stream_index).draw_uniform(counters)

    magnitude = draw_in_bins(mag_edges, cells // len(key_bins), "magnitude")
    drawn_bins = backend.asarray(key_bins)[cells % len(key_bins)]
    key = draw_in_bins(key_edges, drawn_bins, "density").astype(np.float32)
    order = argsort_stable(magnitude)
    return DrawnGalaxies(magnitude[order], key[order])


def create_tie_stream(seed: int) -> RandomStream:
    """Return the stream whose hashes of the particles' IDs are the tie hashes for `seed`."""
    return RandomStream(seed, "ties")


def place_galaxies(
    galaxy_keys: Array, particle_keys: Array, tie_hashes: Array, backend: Backend
) -> Array:
    """Return, for each of `galaxy_keys` in turn, the row of the nearest free particle key.

    Many particles have the same float32 key. They are taken in the order of their `tie_hashes`,
    since the order of the file would concentrate galaxies on one side of the box.
    """
    xp = backend.xp
    if len(galaxy_keys) == 0:
        return xp.empty(0, np.int64)
    packed = xp.empty(len(particle_keys), np.uint64)

    def pack_keys(rows: slice) -> None:
        words = packed[rows].view(np.uint32)
        words[::2] = backend.asarray(tie_hashes[rows])
        words[1::2] = particle_keys[rows].astype(np.float32, copy=False).view(np.uint32)

    backend.map_chunks(pack_keys, len(packed))
    ascending = xp.sort(packed)
    sorted_keys = xp.ascontiguousarray(ascending.view(np.float32)[1::2])
    ranks = backend.load_kernels("matching").match_sorted_values(sorted_keys, galaxy_keys)
    return _find_source_rows(ranks, ascending, packed, backend)


def place_by_class(
    galaxy_keys: Array, classes: Array, tie_hashes: Array, fractions: HostArray, backend: Backend
) -> Array:
    """Return the result of `place_galaxies`, for which `fractions` of the classes probably suffice.

    A class is filled in the order of its `tie_hashes`, so only its lowest hashes are sorted.
    If those of any class are all taken, the matching is repeated with every particle.
    """
    xp = backend.xp
    max_hashes = backend.asarray((fractions * (2**32 - 1)).astype(np.uint32))

    def select_lowest(rows: slice) -> Array:
        return xp.flatnonzero(tie_hashes[rows] <= max_hashes.take(classes[rows])) + rows.start

    rows = xp.concatenate(backend.map_chunks(select_lowest, len(classes)))
    if len(rows) >= len(galaxy_keys):
        selected = classes.take(rows).astype(np.int32)
        matches = place_galaxies(galaxy_keys, selected, tie_hashes.take(rows), backend)
        available, taken = (
            xp.bincount(values, minlength=len(fractions))
            for values in (selected, selected[matches])
        )
        if not ((taken == available) & (max_hashes < 2**32 - 1)).any():
            return rows[matches]
    return place_galaxies(galaxy_keys, classes, tie_hashes, backend)


def _estimate_class_fractions(
    counts: HostArray, galaxy_count: int, particle_counts: HostArray
) -> HostArray:
    """Return an upper bound on the fraction of each class that `galaxy_count` galaxies occupy."""
    expected = counts.sum(axis=0)
    expected *= galaxy_count / expected.sum()
    return np.minimum((expected + 8 * np.sqrt(expected) + 32) / np.maximum(particle_counts, 1), 1)


def _find_source_rows(ranks: Array, ascending: Array, packed: Array, backend: Backend) -> Array:
    """Return the rows of `packed` that are at `ranks` of its sorted copy, `ascending`.

    An argsort of all particles costs several plain sorts. Therefore only those are argsorted whose
    hash has the same leading bits as that of a matched particle.
    """
    xp, matched = backend.xp, ascending[ranks]
    shift = np.uint32(32 - min(len(ranks).bit_length() + 4, len(packed).bit_length(), 32))
    is_marked = xp.zeros(1 << (32 - int(shift)), bool)
    is_marked[matched.view(np.uint32)[::2] >> shift] = True

    def select_marked(rows: slice) -> Array:
        mask = is_marked.take(packed[rows].view(np.uint32)[::2] >> shift)
        return xp.flatnonzero(mask) + rows.start

    rows = xp.concatenate(backend.map_chunks(select_marked, len(packed)))
    order = argsort_stable(marked := packed[rows])
    marked_ranks = xp.searchsorted(marked[order], matched)
    # Particles with equal keys and equal hashes are taken in the order of their rows.
    tied = xp.flatnonzero(ascending[ranks - 1] == matched)
    marked_ranks[tied] += ranks[tied] - xp.searchsorted(ascending, matched[tied])
    return rows[order[marked_ranks]]


@dataclass(frozen=True, eq=False)
class TilePopulator:
    """The steps of pass two on one tile that all domains share."""

    config: PopulateConfig
    tiles: TiledParticles
    tile: int
    key_record: str  # the name of the tile's checkpoint from pass one
    backend: Backend

    def read_tie_hashes(self) -> Array:
        """Return the tie hashes of the tile's particles, on the backend."""
        return self.tiles.read_column(self.tile, "tie_hash", self.backend)

    def read_key_column(self, column: str) -> Array:
        """Return a result of pass one. It is on the host or on any GPU."""
        return self.tiles.store.get(self.key_record, column)

    def read_keys(self) -> tuple[Array, Array]:
        """Return the matching key and R_delta of the particles in the domain, in slice order."""
        r_delta = self.backend.asarray(self.read_key_column("r_delta"))
        if self.config.environment.uses_classes:
            return compute_classes(self.read_key_column, r_delta, self.backend), r_delta
        return r_delta, r_delta

    def populate_candidates(
        self,
        counts: HostArray,
        mag_edges: HostArray,
        galaxy_count: int,
        stream_index: int,
        candidates: Candidates,
        key_counts: HostArray,
    ) -> PlacedGalaxies:
        """Draw `galaxy_count` galaxies from `counts`, and match them to `candidates`.

        `key_counts` is the histogram of the candidates' keys.
        """
        (keys, r_delta, tie_hashes), backend = candidates, self.backend
        environment, seed = self.config.environment, self.config.seed
        drawn = draw_galaxies(
            counts, mag_edges, environment.key_edges, galaxy_count, seed, backend, stream_index
        )
        if environment.uses_classes and 0 < galaxy_count < _MAX_SPARSE_FRACTION * len(keys):
            fractions = _estimate_class_fractions(counts, galaxy_count, key_counts)
            rows = place_by_class(drawn.key, keys, tie_hashes, fractions, backend)
        else:
            rows = place_galaxies(drawn.key, keys, tie_hashes, backend)
        is_close = environment.is_close_match(to_host(keys[rows]), to_host(drawn.key))
        magnitude = to_host(drawn.magnitude)
        return PlacedGalaxies(to_host(rows), magnitude, to_host(r_delta[rows]), is_close)


def build_columns(
    hosts: Halos,
    centrals: Centrals,
    magnitude: HostArray,
    r_delta: HostArray,
    particles: ParticleChunk,
    backend: Backend,
) -> dict[str, HostArray]:
    """Return the columns of `centrals` and of the galaxies on `particles`, brightest first.

    `magnitude` and `r_delta` are those of the latter. Without velocities, there is no such column.
    """
    magnitude = np.concatenate([centrals.magnitude, magnitude])
    order, host_rows = argsort_stable(magnitude), centrals.host_rows

    def merge_values(central_values: Any, placed_values: HostArray) -> HostArray:
        first = np.broadcast_to(central_values, (len(host_rows), *placed_values.shape[1:]))
        return np.concatenate([first, placed_values]).take(order, axis=0)

    position = merge_values(hosts.position[host_rows], particles.position)
    position = position.astype(particles.position.dtype, copy=False)
    if hosts.box_size is not None:
        position = wrap_positions(position, hosts.box_size)
    columns = {"position": position}
    if particles.velocity is not None:
        velocity = merge_values(hosts.velocity[host_rows], particles.velocity)
        columns["velocity"] = velocity.astype(np.float32, copy=False)
    central_host = merge_values(host_rows, np.full(len(r_delta), -1))
    return columns | {
        "mag_r": magnitude[order],
        "r_delta": merge_values(centrals.r_delta, r_delta),
        "central": central_host >= 0,
        **compute_membership_columns(position, hosts, central_host, backend),
        "particle_id": merge_values(-1, particles.id),
    }
