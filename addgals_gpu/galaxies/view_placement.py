"""Pass two on a `LightconeView`: match galaxies to the copies of a tile's particles.

A candidate is a pair of a particle and a copy. The particles are sorted by key bin once, so the
pairs in a slice are already in the order that the matching needs.

A galaxy takes a random free pair in the nearest bin. The nearest key within the bin would not do:
a particle would receive the same galaxies however many of its copies lie in the slice, and one
beside a gap between keys would be favoured in every copy.
"""

from dataclasses import dataclass

import numpy as np

from addgals_gpu.backend import Array, Backend, HostArray, convert_like, get_array_module, to_host
from addgals_gpu.galaxies.lightcone import SliceTable, concatenate_galaxies
from addgals_gpu.galaxies.placement import PlacedGalaxies, draw_galaxies
from addgals_gpu.galaxies.view_keys import CopyGroup, SnapshotDomain, iter_slices
from addgals_gpu.random import RandomStream
from addgals_gpu.simulation import ParticleChunk
from addgals_gpu.sky.coordinates import compute_radii
from addgals_gpu.sky.layers import LayerIndex
from addgals_gpu.sky.transforms import BoxCopies
from addgals_gpu.tiling.checkpoints import CheckpointStore
from cpu_fallback.copies import OUTSIDE

_FEISTEL_ROUNDS = 4
_LAYER_STRIDE = 2.0**15  # exceeds twice the number of key bins


def shuffle_ties(values: Array, indices: Array, stream: RandomStream) -> Array:
    """Map distinct `indices` of the ascending `values` to random distinct ones of equal value.

    Each run of equal values has its own permutation, which is evaluated only at `indices`: a
    Feistel network on a square, repeated until the result is in the run, and then a rotation.
    """
    xp, matched = get_array_module(values), values.take(indices)
    starts = xp.searchsorted(values, matched)
    sizes = xp.searchsorted(values, matched, side="right") - starts
    offsets, rows = indices - starts, xp.flatnonzero(sizes > 2)

    def draw_integers(counters: Array) -> Array:
        return (stream.draw_bits(counters) >> np.uint64(1)).view(np.int64)

    while len(rows):
        side = xp.sqrt((sizes[rows] - 1).astype(np.float64)).astype(np.int64) + 1
        left, right, runs = offsets[rows] // side, offsets[rows] % side, starts[rows] << 24
        for round_index in range(1, _FEISTEL_ROUNDS + 1):
            step = draw_integers(runs | right << 4 | round_index) >> 1
            left, right = right, (left + step) % side
        offsets[rows] = left * side + right
        rows = rows[offsets[rows] >= sizes[rows]]
    return starts + (offsets + (draw_integers(starts << 24) >> 1)) % sizes


def _take_rows(array: Array, rows: HostArray) -> HostArray:
    return to_host(array.take(convert_like(array, rows), axis=0))


@dataclass(frozen=True, eq=False)
class _GroupPopulator:
    """The particles of a `CopyGroup` on the `backend`. A galaxy's row is the index of its pair."""

    part: SnapshotDomain
    index: LayerIndex
    copies: BoxCopies
    position: Array
    bins: Array
    r_delta: Array
    layers: Array
    backend: Backend

    @property
    def _bin_edges(self) -> HostArray:
        """The key edges on the scale of `bins`, on which each bin is centred on its index."""
        return np.arange(len(self.part.domain.config.environment.key_edges)) - 0.5

    def compute_positions(self, pairs: HostArray) -> HostArray:
        rows, copies = np.divmod(pairs, len(self.copies))
        return self.copies.transform_positions(_take_rows(self.position, rows), copies)

    def _match_values(self, values: Array, targets: Array, stream_index: int) -> Array:
        indices = self.backend.load_kernels("matching").match_sorted_values(values, targets)
        stream = RandomStream(self.part.domain.config.seed, "ties", stream_index)
        return shuffle_ties(values, indices, stream)

    def _describe_matches(
        self, pairs: Array, magnitude: Array, drawn_bins: Array
    ) -> PlacedGalaxies:
        rows, environment = pairs // len(self.copies), self.part.domain.config.environment
        r_delta = to_host(self.r_delta.take(rows))
        keys = (
            to_host(self.bins.take(rows)).astype(np.float32)
            if environment.uses_classes
            else r_delta
        )
        drawn_keys = np.interp(to_host(drawn_bins), self._bin_edges, environment.key_edges)
        is_close = environment.is_close_match(keys, drawn_keys)
        return PlacedGalaxies(to_host(pairs), to_host(magnitude), r_delta, is_close)

    def _place_overflow(
        self, table: SliceTable, pairs: Array, bins: Array, occupied: Array
    ) -> list[PlacedGalaxies]:
        """Give each overflow galaxy the layer of a random free pair, and the nearest bin there."""
        backend, xp, config = self.backend, self.backend.xp, self.part.domain.config
        drawn, ranks = table.draw_overflow(config, len(pairs) - len(occupied))
        if not len(ranks):
            return []
        free_before, ranks = xp.sort(occupied) - xp.arange(len(occupied)), backend.asarray(ranks)
        layers = self.layers.take(pairs)
        target_layers = layers.take(ranks + xp.searchsorted(free_before, ranks, side="right"))
        layers[occupied] = OUTSIDE
        free = self.index.sort_by_layer(layers, np.unique(to_host(target_layers)))
        # No layer has more galaxies than free pairs, so one call matches within all layers.
        values = layers.take(free).astype(np.float64) * _LAYER_STRIDE + bins.take(free)
        drawn_bins = np.interp(drawn.key, config.environment.key_edges, self._bin_edges)
        targets = target_layers.astype(np.float64) * _LAYER_STRIDE + backend.asarray(drawn_bins)
        matches = free.take(self._match_values(values, targets, table.stream_index + 1))
        return [self._describe_matches(pairs.take(matches), drawn.magnitude, drawn_bins)]

    def populate_slice(self, table: SliceTable, pairs: Array) -> PlacedGalaxies:
        domain, backend = self.part.domain, self.backend
        drawn = draw_galaxies(
            table.counts,
            table.mag_edges,
            self._bin_edges,
            table.galaxy_count,
            domain.config.seed,
            backend,
            table.stream_index,
        )
        bins = self.bins.take(pairs // len(self.copies)).astype(np.float32)
        matches = backend.xp.empty(0, np.int64)
        if table.galaxy_count:
            matches = self._match_values(bins, drawn.key, table.stream_index)
        placed = self._describe_matches(pairs.take(matches), *drawn)
        placed = concatenate_galaxies([placed, *self._place_overflow(table, pairs, bins, matches)])
        distance = compute_radii(self.compute_positions(placed.rows))
        return domain.evolve_magnitudes(table, placed, distance)


def populate_group(
    part: SnapshotDomain,
    store: CheckpointStore,
    group: CopyGroup,
    group_index: int,
    has_velocities: bool,
    backend: Backend,
) -> tuple[PlacedGalaxies, ParticleChunk]:
    """Return the non-central galaxies of a snapshot's `group`, and their particles."""

    def read_column(column: str) -> Array:
        return backend.asarray(store.get(group.record, column))

    domain, index, box_copies = part.domain, part.create_index(backend), part.copies[group.copies]
    position, bins, r_delta = map(read_column, ("position", "bin", "r_delta"))
    chunks, bin_count = [], len(domain.config.environment.key_edges) - 1
    anchors = read_column("anchor") if box_copies.has_seams else None
    layers = index.find_layers(position, box_copies, anchors)
    populator = _GroupPopulator(part, index, box_copies, position, bins, r_delta, layers, backend)
    for slice_index, pairs, counts in iter_slices(index, layers, bins, bin_count):
        table = domain.read_slice_table(store, part.first_slice + slice_index, group_index, counts)
        chunks.append(populator.populate_slice(table, pairs))
    placed = concatenate_galaxies(chunks)
    rows, copies = np.divmod(placed.rows, len(box_copies))
    ids = part.first_ids[group.copies][copies] + _take_rows(read_column("input_row"), rows)
    velocity = None
    if has_velocities:
        velocity = box_copies.rotate_velocities(_take_rows(read_column("velocity"), rows), copies)
    return placed, ParticleChunk(populator.compute_positions(placed.rows), velocity, ids)
