"""The two-pass driver that populates any `Domain` (Wechsler et al., §3.1, §3.2 and appendix C).

The particles are sorted into tiles, and pass one measures their matching keys. From the histogram
of all keys the domain tabulates the galaxies to draw. Pass two draws each tile's galaxies and
matches them to its particles. The velocities and IDs of those particles are then read from the
input, and the tiles are merged into one catalogue, brightest first.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from operator import call
from typing import Any, NamedTuple

import numpy as np

from addgals_gpu import __version__, progress
from addgals_gpu.backend import Backend, HostArray
from addgals_gpu.catalog import Catalog, ChunkedCatalog, create_snapshot_attrs
from addgals_gpu.density.edge_correction import EDGE_BUFFER
from addgals_gpu.errors import InputError
from addgals_gpu.galaxies.box import PeriodicBox
from addgals_gpu.galaxies.config import PopulateConfig
from addgals_gpu.galaxies.domain import Domain, DomainResult
from addgals_gpu.galaxies.lightcone import LightconeRegion, validate_evolution
from addgals_gpu.galaxies.particle_keys import measure_particle_keys
from addgals_gpu.galaxies.placement import Centrals, TilePopulator, build_columns, create_tie_stream
from addgals_gpu.galaxies.redshift_slices import COMPLETENESS_LABELS
from addgals_gpu.galaxies.view import ViewHalos, estimate_view_resources, populate_view
from addgals_gpu.halos.masses import select_hosts, select_lightcone_hosts
from addgals_gpu.simulation import (
    Halos,
    ParticleChunk,
    ParticleReader,
    SnapshotReader,
    attach_snapshot_header,
    validate_snapshot,
)
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.sky.regions import LightconeReader, Region, map_positions
from addgals_gpu.sky.view import LightconeView
from addgals_gpu.tiling.checkpoints import CheckpointStore, Record, compute_digest
from addgals_gpu.tiling.executors import get_host_concurrency
from addgals_gpu.tiling.gather import gather_particles, locate_rows, read_gathered, release_gathered
from addgals_gpu.tiling.grid import Grid
from addgals_gpu.tiling.merge import get_empty_columns, merge_records, pack_rows
from addgals_gpu.tiling.partition import partition_particles
from addgals_gpu.tiling.pending_input import LoadedInput, PendingInput
from addgals_gpu.tiling.scheduler import ExecutionPlan, Scheduler, Task
from cpu_fallback.threads import map_in_threads

_MERGE_BYTES_PER_ROW = 600  # from the merge of a chunk until it is written
_COLUMN_BYTES_PER_ROW = 400  # while a tile's columns are built
_CHUNK_SIZE_RANGE = 1 << 15, 1 << 20
_HALO_KEY = "the halos"  # in the fingerprint

_log = logging.getLogger(__name__)


class _Input(NamedTuple):
    """One simulation, and the domain that it populates."""

    particles: ParticleReader
    hosts: Halos | PendingInput[Halos]
    domain: Domain


def _select_tile_hosts(
    hosts: Halos, centrals: Centrals, local_rows: HostArray, margin_rows: HostArray
) -> tuple[Halos, Centrals]:
    """Return the `hosts` in a tile and its margin, and the tile's `centrals`, indexed in those."""
    rows = np.sort(np.concatenate([local_rows, margin_rows]))
    indices = np.searchsorted(centrals.host_rows, local_rows)
    indices = indices[np.searchsorted(centrals.host_rows, local_rows, "right") > indices]
    host_rows, magnitude, r_delta = (values[indices] for values in centrals)
    return hosts[rows], Centrals(np.searchsorted(rows, host_rows), magnitude, r_delta)


def _split_hosts(
    grid: Grid, tiles: Sequence[int], hosts: Halos, centrals: Centrals, *, in_process: bool
) -> list[tuple[int, Callable[[], tuple[Halos, Centrals]]]]:
    """Return, for each of `tiles`, the number of hosts that overlap it, and a function for them.

    If the tasks run `in_process`, each copies its own hosts, so that few copies exist at a time.
    """
    if len(grid) == 1:
        return [(len(hosts), partial(_get_hosts, hosts, centrals))]
    assert hosts.radius is not None
    members = grid.split_points(hosts.position, 1.001 * hosts.radius.max(initial=0))
    selectors = [partial(_select_tile_hosts, hosts, centrals, *members[tile]) for tile in tiles]
    if not in_process:
        selectors = [partial(_get_hosts, *selected) for selected in map_in_threads(call, selectors)]
    return [(sum(map(len, members[tile])), f) for tile, f in zip(tiles, selectors, strict=True)]


def _get_hosts(hosts: Halos, centrals: Centrals) -> tuple[Halos, Centrals]:
    return hosts, centrals


def _populate_tile(domain: Domain, create_populator: Callable[[], TilePopulator]) -> Record:
    """Return one tile's non-central galaxies, with the rows of their particles."""
    populator = create_populator()  # here, so that its columns are freed when the task ends
    with progress.track_step("Placing galaxies"):
        placed = domain.place_non_centrals(populator)
    return locate_rows(populator.tiles, populator.tile, placed.rows) | {
        "magnitude": placed.magnitude,
        "r_delta": placed.r_delta,
        "misses": np.array([np.count_nonzero(~placed.is_close_match)]),
    }


def _build_tile_rows(
    domain: Domain,
    store: CheckpointStore,
    placed_record: str,
    read_particles: Callable[[], ParticleChunk],
    select_tile_hosts: Callable[[], tuple[Halos, Centrals]],
    backend: Backend,
) -> Record:
    """Return the catalogue's rows for one tile's centrals and its `placed_record`."""
    hosts, centrals = select_tile_hosts()
    magnitude, r_delta = (store.get(placed_record, column) for column in ("magnitude", "r_delta"))
    columns = build_columns(hosts, centrals, magnitude, r_delta, read_particles(), backend)
    rows = pack_rows(domain.finalize_columns(columns), "mag_r")
    return rows | {"misses": store.get(placed_record, "misses")}


def _populate_domain(
    scheduler: Scheduler, simulation: _Input, has_velocities: bool
) -> DomainResult:
    """Run both passes over one `simulation`."""
    (particles, hosts, domain), store, backend = simulation, scheduler.store, scheduler.backend
    if isinstance(particles, LightconeView):
        assert isinstance(hosts, ViewHalos)
        assert isinstance(domain, LightconeRegion)
        return populate_view(scheduler, particles, hosts, domain, has_velocities)
    tiles = domain.layout.create_tiles(scheduler, domain.name)
    partition_particles(
        scheduler,
        tiles,
        particles,
        velocities=False,
        select=domain.particle_mask,
        tie_stream=create_tie_stream(domain.config.seed),
    )
    if (count := tiles.read_counts()[0].sum()) <= domain.neighbor_count:
        raise InputError(
            f"{particles.source} has {count:,} particles in and around this region, "
            f"but M_delta is {domain.neighbor_count:,} of them"
        )
    if isinstance(hosts, PendingInput):
        hosts = hosts.wait_for_result()
    keys = measure_particle_keys(scheduler, domain, tiles, hosts, particles.source)

    centrals = domain.draw_centrals(hosts, keys.host_rows, keys.host_r_delta)
    deviations = domain.allocate_galaxies(scheduler, keys, hosts, centrals)

    tasks = []
    for tile, load in keys.loads.items():
        create = partial(
            TilePopulator, domain.config, tiles, tile, keys.record_names[tile], backend
        )
        function = partial(_populate_tile, domain, create)
        tasks.append(Task(tiles.get_record_name("galaxies", tile), function, *load))
    scheduler.run_tasks("Placing galaxies", tasks)
    store.release(keys.record_names.values())

    placed_records, tasks = [task.name for task in tasks], []
    ranges = gather_particles(
        scheduler, tiles, particles, placed_records, velocities=has_velocities
    )
    tiles.release_particles()
    in_process = scheduler.pool.kind == "threads"
    tile_hosts = _split_hosts(tiles.grid, list(keys.loads), hosts, centrals, in_process=in_process)
    for tile, placed, tile_ranges, (host_count, select) in zip(
        keys.loads, placed_records, ranges, tile_hosts, strict=True
    ):
        read = partial(read_gathered, tiles, placed, tile_ranges, velocities=has_velocities)
        function = partial(_build_tile_rows, domain, store, placed, read, select, backend)
        size = int(np.diff(tile_ranges[:, 1:]).sum()) + host_count
        name, memory = tiles.get_record_name("rows", tile), _COLUMN_BYTES_PER_ROW * size
        tasks.append(Task(name, function, size, memory, is_checkpoint=False))
    scheduler.run_tasks("Finding host halos", tasks, in_process=in_process)
    store.release(placed_records)
    release_gathered(tiles)
    names, central_count = [task.name for task in tasks], len(centrals.host_rows)
    return DomainResult(names, len(keys.host_rows), central_count, keys.corrected_count, deviations)


def _report_diagnostics(
    results: Sequence[DomainResult], galaxy_count: int, miss_count: int
) -> dict[str, Any]:
    """Log how closely the galaxies follow the model, and return the attribute ``diagnostics``."""
    tables = [deviations for result in results for deviations in result.deviations]
    excess, displaced, moved, moved_far = map(sum, zip(*tables, strict=True))
    central_count = sum(result.central_count for result in results)
    miss_count += round(moved_far)
    _log.log(
        logging.WARNING if miss_count > 0.05 * galaxy_count else logging.INFO,
        f"{galaxy_count:,} galaxies, of which {central_count:,} are centrals; {miss_count:,} "
        "found no close match (a free particle of about the density drawn)",
    )
    _log.log(
        logging.WARNING if excess > 10 + 0.2 * central_count else logging.DEBUG,
        f"The centrals exceed the model's galaxies by {excess:,.1f} at their magnitude and by "
        f"{displaced:,.1f} at their R_delta; they replace the nearest other galaxies",
    )
    return {
        "resolved_hosts": sum(result.resolved_host_count for result in results),
        "centrals": central_count,
        "no_close_match": miss_count,
        "moved_to_another_density": round(moved, 2),
        "centrals_beyond_luminosity_function": round(excess, 2),
        "centrals_beyond_density_model": round(displaced, 2),
    }


def _create_plan(
    inputs: Sequence[_Input],
    fingerprint: dict[str, Any],
    create_attrs: Callable[[list[int]], dict[str, Any]],
    tables: dict[str, Catalog],
) -> ExecutionPlan:
    """Return the plan that populates all `inputs` and merges their galaxies.

    `create_attrs` takes each input's count of edge-corrected particles, and returns the
    catalogue's attributes. `fingerprint` describes the particles.
    """

    def run_stages(scheduler: Scheduler) -> ChunkedCatalog:
        static = [particles.source for particles, *_ in inputs if not particles.has_velocities]
        if static:
            _log.warning(
                "%s has no velocities, so the catalogue has no velocity or redshift_obs", static[0]
            )
        results = [_populate_domain(scheduler, simulation, not static) for simulation in inputs]
        store = scheduler.store
        names = [name for result in results for name in result.record_names]
        galaxy_count, miss_count = (
            sum(int(store.get(name, column)[0]) for name in names) for column in ("count", "misses")
        )
        attrs = create_attrs([result.corrected_count for result in results])
        attrs["diagnostics"] = _report_diagnostics(results, galaxy_count, miss_count)
        schema = Catalog(get_empty_columns(store, names[0]), attrs, tables=tables)
        max_rows = scheduler.get_free_bytes() / _MERGE_BYTES_PER_ROW
        chunk_size = int(np.clip(max_rows, *_CHUNK_SIZE_RANGE))
        thread_count = int(np.clip(max_rows / chunk_size, 1, get_host_concurrency()))
        chunks = partial(
            merge_records, store, names, "mag_r", chunk_size, thread_count=thread_count
        )
        return ChunkedCatalog.from_chunks(schema, galaxy_count, chunks)

    domains = [simulation.domain for simulation in inputs]
    fingerprint = domains[0].config.to_fingerprint() | {
        **fingerprint,
        "tile_size": [domain.layout.grid for domain in domains],
    }
    pending = inputs[0].hosts if isinstance(inputs[0].hosts, PendingInput) else None
    if pending is None:
        fingerprint[_HALO_KEY] = [simulation.hosts for simulation in inputs]
    files = tuple(file for particles, *_ in inputs for file in particles.streamed_files)
    estimates = [domain.estimate for domain in domains]
    return ExecutionPlan(estimates, fingerprint, files, run_stages, pending)


def _select_box_hosts(halos: Halos, particles: SnapshotReader, config: PopulateConfig) -> Halos:
    return select_hosts(attach_snapshot_header(halos, particles), config.model.mass_definition)


def create_pending_hosts(
    read_halos: Callable[[], Halos], particles: SnapshotReader, config: PopulateConfig
) -> PendingInput[Halos]:
    """Return the argument of `plan_box` that calls `read_halos` while `particles` are sorted."""

    def load_hosts() -> LoadedInput[Halos]:
        hosts = _select_box_hosts(halos := read_halos(), particles, config)
        arrays = {id(value): value for item in (halos, hosts) for value in vars(item).values()}
        byte_count = sum(getattr(value, "nbytes", 0) for value in arrays.values())
        return LoadedInput(hosts, {_HALO_KEY: compute_digest([hosts])}, byte_count)

    return PendingInput("Reading halos", load_hosts)


def plan_box(
    particles: SnapshotReader, halos: Halos | PendingInput[Halos], config: PopulateConfig
) -> ExecutionPlan:
    """Validate a snapshot's `particles` and `halos`, and return the plan that populates it."""
    validate_snapshot(particles)
    box = PeriodicBox.from_snapshot(particles, config)
    hosts = (
        halos if isinstance(halos, PendingInput) else _select_box_hosts(halos, particles, config)
    )
    attrs = create_snapshot_attrs(
        "galaxies", particles.box_size, particles.redshift, particles.cosmology
    )
    settings = {"k": box.neighbor_count, "tile_size": box.layout.grid.tile_size}
    attrs |= {"seed": config.seed, "settings": config.to_settings() | settings}
    inputs = [_Input(particles, hosts, box)]
    return _create_plan(inputs, {"the particles": particles}, lambda _: dict(attrs), {})


def _select_nearby_halos(halos: Halos, region: Region) -> Halos:
    """Return the `halos` within `EDGE_BUFFER` of `region`, without a copy if that is all."""
    is_near = map_positions(
        lambda chunk: region.compute_signed_distance(chunk, 2 * EDGE_BUFFER) >= -EDGE_BUFFER,
        halos.position,
    )
    return halos if is_near.all() else halos[is_near]


def plan_lightcone(
    simulations: Sequence[tuple[LightconeReader, Halos, Region]], config: PopulateConfig
) -> ExecutionPlan:
    """Return the plan that populates the regions of `simulations`, which adjoin in distance."""
    readers, _, regions = zip(*simulations, strict=True)
    cosmology = readers[0].cosmology
    max_redshift = float(get_distance_table(cosmology).compute_redshift(regions[-1].far))
    validate_evolution(config, max_redshift)
    config, inputs, domains = config.apply_evolution(max_redshift), [], []
    for index, (particles, halos, region) in enumerate(simulations):
        domains.append(domain := LightconeRegion.from_reader(particles, region, config, index))
        if isinstance(particles, LightconeView):
            domain = replace(domain, estimate=estimate_view_resources(particles, domain))
        nearby, definition = _select_nearby_halos(halos, region), config.model.mass_definition
        hosts = select_lightcone_hosts(nearby, definition, particles.cosmology)
        inputs.append(_Input(particles, hosts, domain))

    def create_attrs(corrected_counts: list[int]) -> dict[str, Any]:
        for reader, count in zip(readers, corrected_counts, strict=True):
            if isinstance(reader, LightconeView):  # a periodic box has no edge
                continue
            _log.info(
                f"{reader.source} ends within R_delta of {count:,} particles; their R_delta is "
                "corrected for the missing volume"
                if count
                else f"{reader.source} extends beyond every edge, so each R_delta is exact"
            )
        extent = replace(regions[0], far=regions[-1].far).to_attrs(cosmology)
        del extent["buffer"]
        settings = config.to_settings() | {
            "k": [domain.neighbor_count for domain in domains],
            "apparent_limit": config.apparent_limit,
            "max_fraction": config.effective_max_fraction,
            "joins": [region.to_attrs(cosmology)["redshift_range"][0] for region in regions[1:]],
            "tile_size": [domain.layout.grid.tile_size for domain in domains],
        }
        if any(reader.rotation_seed is not None for reader in readers):
            settings["rotation_seeds"] = [reader.rotation_seed for reader in readers]
        treatment = ["corrected" if count else "buffer" for count in corrected_counts]
        return {
            "kind": "galaxies",
            "program_version": __version__,
            "cosmology": asdict(cosmology),
            **extent,
            "seed": config.seed,
            "settings": settings,
            "edges": {"treatment": treatment, "corrected_particles": corrected_counts},
        }

    completeness = {
        name: np.concatenate([domain.completeness[name] for domain in domains])
        for name in domains[0].completeness
    }
    fingerprint = {
        "footprint": str(regions[0].footprint),
        "redshifts": [domain.slice_edges for domain in domains],
        "the particles": [reader.fingerprint for reader in readers],
    }
    tables = {"completeness": Catalog(completeness, labels=COMPLETENESS_LABELS)}
    return _create_plan(inputs, fingerprint, create_attrs, tables)
