"""The domain of a lightcone: a footprint and a range of redshift (Wechsler et al., eqs. 3 and 6).

Each redshift slice is populated like a box at its middle redshift. A galaxy then takes the redshift
of its particle, and the magnitude that has the same abundance there, so that n(z) has no steps.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from addgals_gpu.arrays import argsort_stable
from addgals_gpu.backend import (
    CPU_BACKEND,
    Array,
    HostArray,
    convert_like,
    get_array_backend,
    get_array_module,
    to_host,
)
from addgals_gpu.density.edge_correction import EDGE_BUFFER, Coverage, compute_corrected_r_delta
from addgals_gpu.density.tile_search import TileSearch
from addgals_gpu.errors import InputError
from addgals_gpu.galaxies.allocation import (
    Epochs,
    HostSample,
    create_generator,
    fit_smooth_rates,
    select_host_samples,
)
from addgals_gpu.galaxies.config import PopulateConfig
from addgals_gpu.galaxies.domain import Domain, ExpectedDeviations, KeySummary
from addgals_gpu.galaxies.placement import (
    ROW_BYTES,
    Candidates,
    Centrals,
    DrawnGalaxies,
    PlacedGalaxies,
    TilePopulator,
    draw_galaxies,
    place_galaxies,
)
from addgals_gpu.galaxies.redshift_slices import (
    MagnitudeLimits,
    RedshiftSlice,
    compute_slice_table,
    create_slice_edges,
)
from addgals_gpu.model.luminosity import TabulatedLuminosityFunction
from addgals_gpu.simulation import Halos
from addgals_gpu.sky.coordinates import compute_radii, compute_sky_columns
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.sky.layers import LayerIndex
from addgals_gpu.sky.regions import LightconeReader, Region, map_positions
from addgals_gpu.tiling.checkpoints import CheckpointStore
from addgals_gpu.tiling.grid import Grid
from addgals_gpu.tiling.layout import TileLayout
from addgals_gpu.tiling.resources import ResourceEstimate
from addgals_gpu.tiling.scheduler import Scheduler, Task

_ROW_BYTES = ROW_BYTES + 33
_TABLE_BYTES = 2e8  # the peak while a slice's table is computed
_LAYER_WIDTH = 0.5  # Mpc/h; an overflow galaxy retains its distance to this precision
_MAX_STATIC_REDSHIFT = 0.1  # up to which a luminosity function need not evolve
_NO_GALAXIES = PlacedGalaxies._make(np.empty(0, t) for t in (np.int64, float, np.float32, bool))


def validate_evolution(config: PopulateConfig, max_redshift: float) -> None:
    """Reject a luminosity function without a redshift if `max_redshift` is beyond 0.1."""
    table = config.luminosity_function
    if (
        isinstance(table, TabulatedLuminosityFunction)
        and table.redshift is None
        and max_redshift > _MAX_STATIC_REDSHIFT
    ):
        raise InputError(
            f"{table.file or 'the luminosity function'} must state its redshift for a lightcone "
            f"beyond z = {_MAX_STATIC_REDSHIFT:g}: add a first line such as '# z = 0.1' (redshift=)"
        )


def _create_layout(
    particles: LightconeReader,
    region: Region,
    config: PopulateConfig,
    neighbor_count: int,
    distances: HostArray,
    galaxy_density: HostArray,
) -> tuple[TileLayout, ResourceEstimate]:
    """Lay out the tiles of `region`, given the `galaxy_density` at ascending `distances`."""
    density = particles.cosmology.mean_density / particles.particle_mass
    # Anything beyond the outer tiles' faces belongs to those tiles.
    low, high = replace(region, buffer=EDGE_BUFFER).compute_bounds()
    extent = high.max() - low.min()
    grid = Grid.from_tile_size(
        low.min(), extent, periodic=False, density=density, tile_size=config.tile_size
    )
    count = particles.estimate_count(region)
    volumes = 4 / 3 * np.pi * region.footprint.fraction * distances**3
    # No tile lies entirely within the few Mpc/h around the observer, where galaxies are densest.
    stop = max(int(np.searchsorted(distances, distances[0] + grid.tile_size)), 2)
    near_density = np.trapezoid(galaxy_density[:stop], volumes[:stop]) / np.ptp(volumes[:stop])
    per_particle = max(near_density, galaxy_density[stop - 1 :].max()) / density
    layout = TileLayout.from_grid(grid, count, density, np.float32, neighbor_count, per_particle)
    centres = grid.get_centers(np.arange(len(grid)))
    tile_count = max(int(region.intersects_spheres(centres, 0.75**0.5 * grid.tile_size).sum()), 1)
    galaxy_count = float(np.trapezoid(galaxy_density, volumes))
    return layout, layout.estimate_resources(tile_count, galaxy_count, _ROW_BYTES, is_streamed=True)


class SliceTable(NamedTuple):
    """The galaxies that a tile's particles in one slice receive, by magnitude and key."""

    slice_index: int
    counts: HostArray
    overflow_counts: HostArray  # of the galaxies whose key bin has no free particle
    mag_edges: HostArray
    shift_nodes: HostArray
    shifts: HostArray  # see `compute_slice_table`
    galaxy_count: int  # to draw from `counts`
    stream_index: int  # the overflow galaxies use the next one

    def draw_overflow(
        self, config: PopulateConfig, free_count: int
    ) -> tuple[DrawnGalaxies, HostArray]:
        """Draw the overflow galaxies, and for each a distinct index below `free_count`."""
        counts, stream_index, seed = self.overflow_counts, self.stream_index, config.seed
        rng, key_edges = (
            create_generator(seed, "strays", stream_index),
            config.environment.key_edges,
        )
        count = int(rng.binomial(free_count, min(counts.sum() / max(free_count, 1), 1)))
        if not count:  # summing the table would take longer than the rest of a small slice
            return DrawnGalaxies(np.empty(0), np.empty(0, np.float32)), np.empty(0, np.int64)
        drawn = draw_galaxies(
            counts, self.mag_edges, key_edges, count, seed, CPU_BACKEND, stream_index + 1
        )
        return drawn, rng.choice(free_count, count, replace=False)


def concatenate_galaxies(chunks: Iterable[PlacedGalaxies]) -> PlacedGalaxies:
    """Return the galaxies of all `chunks`, in order."""
    return PlacedGalaxies._make(map(np.concatenate, zip(*chunks, strict=True)))


def _place_overflow_galaxies(
    config: PopulateConfig,
    table: SliceTable,
    candidates: Candidates,
    find_layers: Callable[[], Array],
    occupied_rows: HostArray,
) -> PlacedGalaxies:
    """Draw from `table` the galaxies whose key bin has no free particle, and place them.

    In the nearest free bin they would accumulate in a few chance peaks and add noise to n(z).
    Instead, as in the paper, each draws a distance (one of the layers that `find_layers` gives the
    `candidates`) and takes the nearest key there. The matching runs on the host, because the layers
    are many and small.
    """
    free_count = len(candidates.key) - len(occupied_rows)
    drawn, free_indices = table.draw_overflow(config, free_count)
    if not len(free_indices):
        return _NO_GALAXIES
    layers = find_layers()
    xp = get_array_module(layers)
    layers[convert_like(layers, occupied_rows)] = -1
    counts = to_host(xp.bincount(layers + 1))[1:]
    # Drawing without replacement gives no layer more galaxies than particles.
    targets = np.searchsorted(counts.cumsum(), free_indices, "right")
    is_target = np.bincount(targets, minlength=len(counts) + 1) > 0  # the last is for layer -1
    members = xp.flatnonzero(convert_like(layers, is_target)[layers])
    members = members[argsort_stable(layers[members])]
    keys, hashes = to_host(candidates.key[members]), to_host(candidates.tie_hash[members])
    indices, stops = np.empty(len(targets), np.int64), (counts * is_target[:-1]).cumsum()
    for layer in np.unique(targets).tolist():
        galaxies, span = targets == layer, slice(stops[layer] - counts[layer], stops[layer])
        matched = place_galaxies(drawn.key[galaxies], keys[span], hashes[span], CPU_BACKEND)
        indices[galaxies] = span.start + matched
    rows = members[convert_like(members, indices)]
    is_close = config.environment.is_close_match(keys[indices], drawn.key)
    return PlacedGalaxies(
        to_host(rows), drawn.magnitude, to_host(candidates.r_delta[rows]), is_close
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class LightconeRegion(Domain):
    """The part of a lightcone that one simulation populates."""

    coverage: Coverage
    limits: MagnitudeLimits
    slice_edges: HostArray  # in Mpc/h
    epochs: Epochs
    completeness: dict[str, HostArray]

    @classmethod
    def from_reader(
        cls, particles: LightconeReader, region: Region, config: PopulateConfig, index: int
    ) -> "LightconeRegion":
        """Validate `config` for `region` of the `index`-th simulation, and lay out the tiles."""
        cosmology, table = particles.cosmology, get_distance_table(particles.cosmology)
        edges = create_slice_edges(region, particles.shell_edges or ())
        distances = np.interp(np.arange(4 * len(edges) - 3) / 4, range(len(edges)), edges)
        redshifts = table.compute_redshift(distances)
        neighbor_count = config.validate_particles(
            particles.simulation, *redshifts[[0, -1]].round(8)
        )
        density = cosmology.mean_density / particles.particle_mass
        limits = MagnitudeLimits.from_particle_density(
            config, cosmology, density, redshifts[[0, -1]]
        )
        completeness = limits.compute_completeness(redshifts, particles.source)
        layout, estimate = _create_layout(
            particles, region, config, neighbor_count, distances, completeness["number_density"]
        )
        middles = (edges[1:] + edges[:-1]) / 2
        if particles.shell_edges is None or particles.shell_redshifts is None:
            epochs = Epochs(table.compute_redshift(middles), stepped=False)
        else:
            shells = np.searchsorted(particles.shell_edges, middles)
            epochs = Epochs(np.array(particles.shell_redshifts)[shells], stepped=True)
        coverage = Coverage(particles.region, region)
        return cls(
            config=config,
            layout=layout,
            estimate=estimate,
            neighbor_count=neighbor_count,
            name=f"cone{index}",
            index=index,
            slice_count=len(middles),
            particle_mask=coverage.select_positions,
            is_covered=coverage.contains,
            coverage=coverage,
            limits=limits,
            slice_edges=edges,
            epochs=epochs,
            completeness=completeness,
        )

    def _compute_redshift(self, distance: Any) -> Any:
        return get_distance_table(self.limits.cosmology).compute_redshift(distance)

    def _get_slice(self, slice_index: int) -> RedshiftSlice:
        near, far = self.slice_edges[slice_index : slice_index + 2]
        redshifts = self._compute_redshift([near, (near + far) / 2, far]).tolist()
        volume = Region(self.coverage.target_region.footprint, near, far).volume
        return RedshiftSlice._make([*redshifts, volume])

    def _find_slices(self, position: HostArray) -> HostArray:
        distance = compute_radii(position)
        return np.asarray(np.searchsorted(self.slice_edges[1:-1], distance, "right"), np.uint16)

    def _get_table_name(self, slice_index: int) -> str:
        return f"{self.name}-table-{slice_index}"

    def _is_within_limit(self, magnitude: HostArray, redshift: HostArray) -> HostArray:
        return magnitude.astype(np.float32) < self.limits.compute_limit(redshift)

    def contains(self, position: HostArray) -> HostArray:
        """Select the rows inside the footprint and the redshift range."""
        return self.coverage.target_region.contains(position)

    def sort_into_slices(self, position: Array) -> tuple[Array, HostArray]:
        """Sort the rows inside the region by their slice, nearest first."""
        footprint = self.coverage.target_region.footprint
        index = LayerIndex(footprint, self.slice_edges, get_array_backend(position))
        return index.sort_by_slice(index.locate_positions(position))

    def measure_r_delta(
        self, search: TileSearch, points: Array, *, at_particles: bool
    ) -> tuple[Array, int]:
        """Return distances that are exact where the input contains the sphere, else corrected."""
        return compute_corrected_r_delta(
            search, self.coverage, self.neighbor_count, points, at_particles=at_particles
        )

    def draw_centrals(self, hosts: Halos, rows: HostArray, r_delta: HostArray) -> Centrals:
        """Draw each central at the redshift of its host."""
        model, position = self.config.model, hosts.position[rows]
        redshift = self._compute_redshift(compute_radii(position))
        slices, magnitude = self._find_slices(position), self._draw_central_noise(hosts.id[rows])
        for slice_index in np.unique(slices).tolist():
            near, middle, far, _ = self._get_slice(slice_index)
            members = np.flatnonzero(slices == slice_index)
            mass = hosts.mass[rows[members]]
            first, last = (model.compute_central_magnitude(mass, z) for z in (near, far))
            magnitude[members] *= model.centrals.get_scatter(middle)
            magnitude[members] += first + (last - first) * (redshift[members] - near) / (far - near)
        mask = self._is_within_limit(magnitude, redshift)
        return Centrals(rows[mask], magnitude[mask], r_delta[mask])

    def allocate_galaxies(
        self, scheduler: Scheduler, keys: KeySummary, hosts: Halos, centrals: Centrals
    ) -> list[ExpectedDeviations]:
        """Store a table of galaxies per particle for each slice that has particles."""
        particle_counts, mass = keys.key_counts.sum(axis=1), hosts.mass[keys.host_rows]
        rates = fit_smooth_rates(keys.key_counts, particle_counts, self.epochs, self.neighbor_count)
        distance = compute_radii(hosts.position[keys.host_rows])
        samples = select_host_samples(
            mass, distance, self.slice_edges, particle_counts, self.epochs
        )
        tasks = []
        for slice_index in np.flatnonzero(particle_counts).tolist():
            bounds, (rows, weights) = self._get_slice(slice_index), samples[slice_index]
            # The cosmic mean, so that an entire lightcone can be overdense or underdense.
            mean_count = self.layout.density * bounds.volume
            key_counts = mean_count * rates[slice_index] / rates[slice_index].sum()
            sample = HostSample(mass[rows], keys.host_r_delta[rows], mean_count * weights)
            function = partial(compute_slice_table, bounds, self.limits, key_counts, sample)
            tasks.append(Task(self._get_table_name(slice_index), function, 1, _TABLE_BYTES))
        scheduler.run_tasks("Tabulating redshift slices", tasks)
        return [
            ExpectedDeviations(*scheduler.store.get(task.name, "deviations").tolist())
            for task in tasks
        ]

    def read_slice_table(
        self, store: CheckpointStore, slice_index: int, tile: int, key_counts: HostArray
    ) -> SliceTable:
        """Scale a slice's table to the `key_counts` of a `tile`, and draw its galaxy count."""
        rates, overflow_rates, mag_edges, nodes, shifts = (
            store.get(self._get_table_name(slice_index), column)
            for column in ("rates", "overflow_rates", "mag_edges", "shift_nodes", "shifts")
        )
        counts, particle_count = rates * key_counts, int(key_counts.sum())
        stream_index = 2 * ((self.index << 10 | slice_index) << 20 | tile)
        rng = create_generator(self.config.seed, "number", stream_index)
        count = int(rng.binomial(particle_count, min(counts.sum() / particle_count, 1)))
        overflow = overflow_rates * np.float64(particle_count)
        return SliceTable(
            slice_index, counts, overflow, mag_edges, nodes, shifts, count, stream_index
        )

    def evolve_magnitudes(
        self, table: SliceTable, placed: PlacedGalaxies, distance: HostArray
    ) -> PlacedGalaxies:
        """Shift `placed` to the redshifts of their `distance`, and drop those beyond the limit."""
        near, _, far, _ = self._get_slice(table.slice_index)
        redshift = self._compute_redshift(distance)
        first, last = (np.interp(placed.magnitude, table.shift_nodes, s) for s in table.shifts)
        magnitude = placed.magnitude + first + (last - first) * (redshift - near) / (far - near)
        mask = self._is_within_limit(magnitude, redshift)
        return PlacedGalaxies._make(v[mask] for v in placed._replace(magnitude=magnitude))

    def _populate_slice(
        self,
        populator: TilePopulator,
        table: SliceTable,
        candidates: Candidates,
        key_counts: HostArray,
        position: Array,
        rows: Array,
    ) -> PlacedGalaxies:
        """Place galaxies on `candidates`: the `rows` of a tile's `position` that are in a slice."""

        def find_layers() -> Array:
            distance = map_positions(compute_radii, position.take(rows, axis=0))
            depth = distance - float(self.slice_edges[table.slice_index])
            return (depth / _LAYER_WIDTH).astype(np.int32)

        placed = populator.populate_candidates(
            table.counts,
            table.mag_edges,
            table.galaxy_count,
            table.stream_index,
            candidates,
            key_counts,
        )
        overflow = _place_overflow_galaxies(
            self.config, table, candidates, find_layers, placed.rows
        )
        placed = concatenate_galaxies([placed, overflow])
        tile_rows = rows[convert_like(rows, placed.rows)]
        distance = compute_radii(to_host(position.take(tile_rows, axis=0)))
        return self.evolve_magnitudes(table, placed._replace(rows=to_host(tile_rows)), distance)

    def place_non_centrals(self, populator: TilePopulator) -> PlacedGalaxies:
        """Populate each slice of the tile from that slice's table."""
        tiles, tile, backend = populator.tiles, populator.tile, populator.backend
        rows = backend.asarray(populator.read_key_column("rows"))
        slice_counts, key_counts = map(populator.read_key_column, ("slice_counts", "key_counts"))
        columns = *populator.read_keys(), populator.read_tie_hashes().take(rows)
        position, stops = (
            tiles.read_column(tile, "position", backend),
            slice_counts.cumsum().tolist(),
        )
        chunks = [_NO_GALAXIES]
        for slice_index, counts in zip(
            np.flatnonzero(slice_counts).tolist(), key_counts, strict=True
        ):
            span = slice(stops[slice_index] - int(slice_counts[slice_index]), stops[slice_index])
            candidates = Candidates._make(values[span] for values in columns)
            table = self.read_slice_table(tiles.store, slice_index, tile, counts)
            chunks.append(
                self._populate_slice(populator, table, candidates, counts, position, rows[span])
            )
        return concatenate_galaxies(chunks)

    def finalize_columns(self, columns: dict[str, HostArray]) -> dict[str, HostArray]:
        """Add the sky coordinates, the redshifts and the index of the simulation."""
        position = columns["position"]
        velocity = columns.get("velocity", np.zeros_like(position))
        sky_columns = compute_sky_columns(position, velocity, self.limits.cosmology)
        if "velocity" not in columns:
            del sky_columns["redshift_obs"]
        return columns | {
            "mag_r": columns["mag_r"].astype(np.float32),
            **sky_columns,
            "simulation": np.full(len(position), self.index, np.uint8),
        }
