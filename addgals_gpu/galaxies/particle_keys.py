"""Pass one: measure each particle's R_delta and matching key, and count the keys."""

import logging
from collections.abc import Callable
from functools import partial

import numpy as np

from addgals_gpu.backend import Array, Backend, HostArray, to_host
from addgals_gpu.density.cell_counts import store_cell_counts
from addgals_gpu.density.tile_search import TileSearch
from addgals_gpu.errors import InputError
from addgals_gpu.galaxies.allocation import count_keys
from addgals_gpu.galaxies.domain import Domain, KeySummary
from addgals_gpu.galaxies.placement import compute_classes
from addgals_gpu.model.particle_classes import (
    MAX_HOST_DISTANCE,
    ParticleClassifier,
    compute_mean_r_delta,
    compute_tile_density,
    create_density_mesh,
)
from addgals_gpu.simulation import Halos
from addgals_gpu.tiling.checkpoints import Record
from addgals_gpu.tiling.layout import TileLayout, compute_mean_neighbor_distance
from addgals_gpu.tiling.partition import TiledParticles
from addgals_gpu.tiling.scheduler import Scheduler, Task

_log = logging.getLogger(__name__)


def classify_surroundings(
    domain: Domain, search: TileSearch, position: Array, hosts: Halos
) -> Record:
    """Return the columns for `compute_classes` of `position` in the tile of `search`.

    `hosts` are the resolved ones. Beside its R_delta, a particle's class needs only one byte.
    """
    assert hosts.cosmology is not None
    mean_r_delta = compute_mean_r_delta(domain.config.model.delta_mass, hosts.cosmology)
    record = {"mean_r_delta": np.array([mean_r_delta]), "surroundings": np.empty(0, np.uint8)}
    if len(position) == 0:
        return record
    grid = compute_tile_density(
        search.tiles, position, domain.layout.density, domain.is_covered, search.backend
    )
    classifier = ParticleClassifier(hosts, grid, mean_r_delta, search.backend)
    return record | {"surroundings": classifier.classify_surroundings(position)}


def run_key_tasks(
    scheduler: Scheduler,
    domain: Domain,
    layout: TileLayout,
    tiles: TiledParticles,
    measure_tile: Callable[[TiledParticles, int, HostArray, Halos | None, Backend], Record],
    host_position: HostArray,
    resolved: Halos,
) -> tuple[dict[int, tuple[int, float]], HostArray]:
    """Store the keys of all `tiles`. Return their loads, and R_delta at `host_position`.

    `measure_tile` receives the tile's part of `host_position` and, if the keys are classes, the
    `resolved` hosts that affect them. The cell counts for `classify_surroundings` are stored.
    """
    store, members = scheduler.store, None
    if domain.config.environment.uses_classes:
        assert resolved.radius is not None
        margin = MAX_HOST_DISTANCE * resolved.radius.max(initial=0)
        members = tiles.grid.split_points(resolved.position, margin)
    local_rows = [rows for rows, _ in tiles.grid.split_points(host_position, 0)]
    loads, tasks = layout.estimate_tile_loads(scheduler, tiles, list(map(len, local_rows))), {}
    for tile, load in loads.items():
        nearby = None if members is None else resolved[np.sort(np.concatenate(members[tile]))]
        position, name = host_position[local_rows[tile]], tiles.get_record_name("keys", tile)
        function = partial(measure_tile, tiles, tile, position, nearby, scheduler.backend)
        tasks[tile] = Task(name, function, *load, scheduler.is_r_delta_checkpoint)

    count_names = []
    if members is not None and any(task.name not in store for task in tasks.values()):
        mesh = create_density_mesh(tiles.grid.period)
        count_names = store_cell_counts(scheduler, tiles, mesh, loads)
    tiles.run_searches(scheduler, tasks)
    store.delete(count_names)
    r_delta = np.zeros(len(host_position), np.float32)
    for tile, task in tasks.items():
        r_delta[local_rows[tile]] = store.get(task.name, "host_r_delta")
    return loads, r_delta


def _measure_tile(
    domain: Domain,
    tiles: TiledParticles,
    tile: int,
    host_position: HostArray,
    nearby_hosts: Halos | None,
    backend: Backend,
) -> Record:
    """Return one tile's keys: classes if `nearby_hosts` are given, and otherwise R_delta."""
    search = TileSearch(tiles, tile, backend)
    rows, slice_counts = domain.sort_into_slices(search.tile_points)
    position = search.tile_points if rows is None else search.tile_points.take(rows, axis=0)
    host_r_delta = to_host(domain.measure_r_delta(search, host_position, at_particles=False)[0])
    keys, corrected_count = domain.measure_r_delta(search, position, at_particles=True)
    search.release_tree()
    record = {
        "host_r_delta": host_r_delta,
        "r_delta": keys,
        "slice_counts": slice_counts,
        "corrected_count": np.array([corrected_count]),
    }
    if rows is not None:
        record["rows"] = rows.astype(np.uint32)
    if nearby_hosts is not None:
        record |= classify_surroundings(domain, search, position, nearby_hosts)
        keys = compute_classes(record.__getitem__, keys, backend)
    key_edges = domain.config.environment.key_edges
    key_counts = [
        count_keys(backend.asarray(keys[stop - count : stop]), key_edges)
        for stop, count in zip(slice_counts.cumsum().tolist(), slice_counts.tolist(), strict=True)
        if count
    ]
    return record | {"key_counts": np.array(key_counts, np.int64).reshape(-1, len(key_edges) - 1)}


def validate_host_densities(domain: Domain, hosts: Halos, r_delta: HostArray, source: str) -> None:
    """Reject resolved `hosts` whose `r_delta` shows that they are unrelated to the particles."""
    if len(r_delta) == 0:
        _log.warning(
            "%s has no host halo above %.3g Msun/h, so there are no centrals",
            *(hosts.source, domain.config.min_halo_mass),
        )
    mean_r_delta = compute_mean_neighbor_distance(domain.neighbor_count, domain.layout.density)

    def is_at_mean_density(radii: HostArray) -> bool:
        return len(radii) >= 10 and bool(np.median(radii) > 0.9 * mean_r_delta)

    message = (
        f"the halos of {hosts.source} do not lie in dense regions of {source}: "
        "are they from another simulation, or measured from another origin?"
    )
    # These contain k particles within their own radius. Lighter ones may barely change R_delta.
    if is_at_mean_density(r_delta[hosts.mass >= domain.config.model.delta_mass]):
        raise InputError(message)
    if is_at_mean_density(r_delta):
        _log.warning("%s", message)


def measure_particle_keys(
    scheduler: Scheduler, domain: Domain, tiles: TiledParticles, hosts: Halos, source: str
) -> KeySummary:
    """Run pass one on all `tiles` of `domain`. `source` names the particles in messages."""
    resolved_rows = np.flatnonzero(hosts.mass >= domain.config.min_halo_mass)
    resolved, environment = hosts[resolved_rows], domain.config.environment
    host_rows = resolved_rows[domain.contains(resolved.position)]
    measure_tile, host_position = partial(_measure_tile, domain), hosts.position[host_rows]
    loads, r_delta = run_key_tasks(
        scheduler, domain, domain.layout, tiles, measure_tile, host_position, resolved
    )

    names = {tile: tiles.get_record_name("keys", tile) for tile in loads}
    store, corrected_count = scheduler.store, 0
    key_counts = np.zeros((domain.slice_count, len(environment.key_edges) - 1), np.int64)
    for name in names.values():
        key_counts[store.get(name, "slice_counts") > 0] += store.get(name, "key_counts")
        corrected_count += int(store.get(name, "corrected_count")[0])
    validate_host_densities(domain, hosts[host_rows], r_delta, source)
    if not key_counts.any():
        raise InputError(f"{source} has no particle in this region")
    return KeySummary(loads, names, key_counts, corrected_count, host_rows, r_delta)
