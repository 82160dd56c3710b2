"""The domain of a snapshot: a periodic box at one redshift (Wechsler et al., §3.1 and §3.2)."""

import math
from dataclasses import dataclass

import numpy as np

from addgals_gpu.backend import Array, HostArray
from addgals_gpu.density.tile_search import TileSearch
from addgals_gpu.errors import InputError
from addgals_gpu.galaxies.allocation import (
    HostSample,
    compute_non_central_counts,
    compute_tile_counts,
    draw_tile_galaxy_counts,
    fit_to_key_counts,
)
from addgals_gpu.galaxies.config import PopulateConfig
from addgals_gpu.galaxies.domain import Domain, ExpectedDeviations, KeySummary
from addgals_gpu.galaxies.placement import (
    ROW_BYTES,
    Candidates,
    Centrals,
    PlacedGalaxies,
    TilePopulator,
    find_used_bins,
)
from addgals_gpu.model.centrals import create_magnitude_edges
from addgals_gpu.model.luminosity import round_below_limit
from addgals_gpu.simulation import Halos, SnapshotReader
from addgals_gpu.tiling.layout import create_box_layout
from addgals_gpu.tiling.scheduler import Scheduler

_TABLE_RECORD = "box-table"


@dataclass(frozen=True, kw_only=True, eq=False)
class PeriodicBox(Domain):
    """A domain of one slice without edges, whose galaxy count is the luminosity function's."""

    redshift: float
    mag_limit: float
    cumulative_counts: HostArray  # galaxies brighter than each edge of the magnitude bins

    @classmethod
    def from_snapshot(cls, particles: SnapshotReader, config: PopulateConfig) -> "PeriodicBox":
        """Validate `config` for the header of `particles`, and lay out the tiles."""
        redshift, mag_limit = particles.redshift, config.effective_mag_limit
        assert mag_limit is not None
        neighbor_count = config.validate_particles(particles, redshift)
        config = config.apply_evolution(redshift)
        config.validate_depth(mag_limit, redshift)
        edges, function = create_magnitude_edges(mag_limit), config.effective_luminosity_function
        counts = function.cumulative(edges, redshift) * particles.box_size**3
        if counts[-1] > len(particles):
            faintest = math.floor(100 * np.interp(len(particles), counts, edges) - 0.01) / 100
            raise InputError(
                f"the magnitude limit {mag_limit:g} gives {counts[-1]:,.0f} galaxies, but "
                f"{particles.source} has only {len(particles):,} particles; "
                f"the faintest limit that would work is {faintest:.2f}"
            )
        layout = create_box_layout(
            particles,
            config.tile_size,
            neighbor_count,
            galaxies_per_particle=counts[-1] / len(particles),
        )
        is_streamed = bool(particles.streamed_files)
        key_bytes = 4 + config.environment.uses_classes
        return cls(
            config=config,
            layout=layout,
            estimate=layout.estimate_resources(
                len(layout.grid),
                counts[-1],
                ROW_BYTES,
                is_streamed=is_streamed,
                key_bytes=key_bytes,
            ),
            neighbor_count=neighbor_count,
            name="box",
            redshift=redshift,
            mag_limit=mag_limit,
            cumulative_counts=counts,
        )

    def contains(self, position: HostArray) -> HostArray:
        """Select every row."""
        return np.ones(len(position), bool)

    def sort_into_slices(self, position: Array) -> tuple[None, HostArray]:
        """Put all rows in one slice."""
        return None, np.array([len(position)])

    def measure_r_delta(
        self, search: TileSearch, points: Array, *, at_particles: bool
    ) -> tuple[Array, int]:
        """Return the exact distances."""
        return search.compute_distances(self.neighbor_count + at_particles, points), 0

    def draw_centrals(self, hosts: Halos, rows: HostArray, r_delta: HostArray) -> Centrals:
        """Draw at the redshift of the snapshot."""
        model, noise = self.config.model, self._draw_central_noise(hosts.id[rows])
        mean = model.compute_central_magnitude(hosts.mass[rows], self.redshift)
        magnitude = mean + model.centrals.get_scatter(self.redshift) * noise
        return Centrals._make(v[magnitude < self.mag_limit] for v in (rows, magnitude, r_delta))

    def allocate_galaxies(
        self, scheduler: Scheduler, keys: KeySummary, hosts: Halos, centrals: Centrals
    ) -> list[ExpectedDeviations]:
        """Store one table for the box, and each tile's galaxy count."""
        config, store, key_counts = self.config, scheduler.store, keys.key_counts[0]
        counts, excess, displaced = compute_non_central_counts(
            config,
            create_magnitude_edges(self.mag_limit),
            np.diff(self.cumulative_counts),
            key_counts,
            self.redshift,
            HostSample(hosts.mass[keys.host_rows], keys.host_r_delta),
        )
        moved = moved_far = 0.0
        if len(self.layout.grid) > 1:
            counts, moved, moved_far = fit_to_key_counts(counts, key_counts, config.environment)
        if _TABLE_RECORD not in store:
            by_key = counts.sum(axis=0)
            total_count = max(round(self.cumulative_counts[-1]) - len(centrals.host_rows), 0)
            expected_counts = [
                compute_tile_counts(by_key, store.get(name, "key_counts").sum(0), key_counts).sum()
                for name in keys.record_names.values()
            ]
            tile_counts = np.zeros(len(self.layout.grid), np.int64)
            tile_counts[list(keys.loads)] = draw_tile_galaxy_counts(
                total_count if by_key.any() else 0,
                np.array(expected_counts),
                np.array([particle_count for particle_count, _ in keys.loads.values()]),
                config.seed,
            )
            key_bins = find_used_bins(counts)
            table = {"counts": counts.take(key_bins, axis=1), "key_bins": key_bins}
            store.put(_TABLE_RECORD, table | {"key_counts": key_counts, "tile_counts": tile_counts})
        return [ExpectedDeviations(excess, displaced, moved, moved_far)]

    def place_non_centrals(self, populator: TilePopulator) -> PlacedGalaxies:
        """Draw from the tile's fraction of the box's table."""
        counts, key_bins, key_counts, tile_counts = (
            populator.tiles.store.get(_TABLE_RECORD, column)
            for column in ("counts", "key_bins", "key_counts", "tile_counts")
        )
        tile_key_counts = populator.read_key_column("key_counts").sum(axis=0)
        table = np.zeros((len(counts), len(key_counts)))
        table[:, key_bins] = compute_tile_counts(
            counts, tile_key_counts[key_bins], key_counts[key_bins]
        )
        return populator.populate_candidates(
            table,
            create_magnitude_edges(self.mag_limit),
            int(tile_counts[populator.tile]),
            populator.tile,
            Candidates(*populator.read_keys(), populator.read_tie_hashes()),
            tile_key_counts,
        )

    def finalize_columns(self, columns: dict[str, HostArray]) -> dict[str, HostArray]:
        """Round the magnitudes so that none equals the limit."""
        return columns | {"mag_r": round_below_limit(columns["mag_r"], self.mag_limit)}
