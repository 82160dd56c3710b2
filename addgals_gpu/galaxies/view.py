"""Populate a `LightconeView`: measure keys in each snapshot, and draw galaxies in each copy."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from addgals_gpu import progress
from addgals_gpu.backend import Backend, HostArray
from addgals_gpu.errors import InputError
from addgals_gpu.galaxies.domain import DomainResult, KeySummary
from addgals_gpu.galaxies.lightcone import LightconeRegion
from addgals_gpu.galaxies.particle_keys import validate_host_densities
from addgals_gpu.galaxies.placement import Centrals, build_columns
from addgals_gpu.galaxies.view_keys import CopyGroup, SnapshotDomain, measure_snapshot_keys
from addgals_gpu.galaxies.view_placement import populate_group
from addgals_gpu.halos.anchors import HostSpheres
from addgals_gpu.simulation import Halos, ParticleChunk
from addgals_gpu.sky.coordinates import compute_radii
from addgals_gpu.sky.transforms import BoxCopies
from addgals_gpu.sky.view import LightconeView
from addgals_gpu.tiling.checkpoints import CheckpointStore, Record
from addgals_gpu.tiling.merge import pack_rows
from addgals_gpu.tiling.resources import ResourceEstimate
from addgals_gpu.tiling.scheduler import Scheduler, Task
from cpu_fallback.copies import MAX_ANCHOR_DISTANCE

_CENTRALS_PER_TASK, _BYTES_PER_CENTRAL = 1 << 18, 500
# Of a snapshot's particle: sorted by key, and in the partition with its margins.
_SORTED_BYTES, _PARTITION_BYTES, _KEY_BYTES = 34, 32, 5
_ANCHOR_BYTES = 12


@dataclass(frozen=True, kw_only=True, eq=False)
class ViewHalos(Halos):
    """The halos of a `LightconeView`, and their origins in its snapshots."""

    shell_index: HostArray
    snapshot_row: HostArray
    box_position: HostArray
    resolved_hosts: tuple[Halos, ...]  # of each shell's box, in the model's mass definition
    host_spheres: tuple[HostSpheres | None, ...]  # of each shell's box, if the view has seams


def estimate_view_resources(view: LightconeView, domain: LightconeRegion) -> ResourceEstimate:
    """Return the estimate of `domain` with the records of `view`, which has no particle copies."""
    region, estimate, counts = domain.coverage.target_region, domain.estimate, []
    for shell in view.shells:
        near, far = np.clip(shell.replication.shell[:2], region.near, region.far)
        fraction = (far**3 - near**3) / (region.far**3 - region.near**3)
        counts.append(min(fraction * estimate.particle_count, shell.snapshot.count))
    anchor_bytes = 0 if view.rotation_seed is None else _ANCHOR_BYTES
    resident_bytes = (_SORTED_BYTES + anchor_bytes + _PARTITION_BYTES) * sum(counts)
    key_bytes, row_bytes = _KEY_BYTES * sum(counts), estimate.row_count * estimate.row_bytes
    return estimate._replace(
        scratch_bytes=resident_bytes + key_bytes + row_bytes,
        resident_bytes=resident_bytes,
        key_bytes=key_bytes,
    )


def _pack_galaxies(
    domain: LightconeRegion, columns: dict[str, HostArray], miss_count: int
) -> Record:
    return pack_rows(domain.finalize_columns(columns), "mag_r") | {"misses": np.array([miss_count])}


def _build_group_rows(
    part: SnapshotDomain,
    store: CheckpointStore,
    group: CopyGroup,
    group_index: int,
    hosts: Halos,
    has_velocities: bool,
    backend: Backend,
) -> Record:
    with progress.track_step("Placing galaxies"):
        placed, particles = populate_group(part, store, group, group_index, has_velocities, backend)
    centrals = Centrals(np.empty(0, np.intp), placed.magnitude[:0], placed.r_delta[:0])
    columns = build_columns(hosts, centrals, placed.magnitude, placed.r_delta, particles, backend)
    return _pack_galaxies(part.domain, columns, int(np.count_nonzero(~placed.is_close_match)))


def _build_central_rows(
    domain: LightconeRegion,
    hosts: Halos,
    centrals: Centrals,
    has_velocities: bool,
    backend: Backend,
) -> Record:
    empty = np.empty((0, 3), np.float32)
    particles = ParticleChunk(empty, empty if has_velocities else None, np.empty(0, np.int64))
    columns = build_columns(
        hosts, centrals, centrals.magnitude[:0], centrals.r_delta[:0], particles, backend
    )
    return _pack_galaxies(domain, columns, 0)


def _iter_central_tasks(
    domain: LightconeRegion,
    hosts: Halos,
    centrals: Centrals,
    has_velocities: bool,
    backend: Backend,
) -> Iterator[Task]:
    """Yield at least one task, so that a catalogue without galaxies has a schema."""
    for start in range(0, max(len(centrals.host_rows), 1), _CENTRALS_PER_TASK):
        rows, magnitude, r_delta = (v[start : start + _CENTRALS_PER_TASK] for v in centrals)
        local = hosts[rows], Centrals(np.arange(len(rows)), magnitude, r_delta)
        function = partial(_build_central_rows, domain, *local, has_velocities, backend)
        yield Task(
            f"{domain.name}-centrals-{start}", function, len(rows), _BYTES_PER_CENTRAL * len(rows)
        )


def _iter_group_tasks(
    scheduler: Scheduler,
    parts: Sequence[tuple[SnapshotDomain, list[CopyGroup]]],
    hosts: Halos,
    has_velocities: bool,
) -> Iterator[Task]:
    """Yield a task for each group of copies, with the `hosts` that may contain its galaxies."""
    from scipy.spatial import KDTree

    assert hosts.radius is not None
    margin = 1.001 * hosts.radius.max(initial=0) + 0.01
    distance, zone_trees = compute_radii(hosts.position), {}

    def find_hosts(copies: BoxCopies, center: HostArray, tile_size: float) -> HostArray:
        """Return the hosts near a tile in `copies` of one zone, searching on the box's axes."""
        near, far = copies.widen_seams(MAX_ANCHOR_DISTANCE + margin).seams[0]
        if far not in zone_trees:
            rows = np.flatnonzero((distance >= near) & (distance < far))
            points = hosts.position[rows] @ copies.rotations[0]
            tree = KDTree(points, leafsize=64, balanced_tree=False, compact_nodes=False)
            zone_trees[far] = rows, tree
        rows, tree = zone_trees[far]
        found = tree.query_ball_point(
            copies.shifts + center, tile_size / 2 + margin, np.inf, return_sorted=False
        )
        return rows[np.fromiter(itertools.chain.from_iterable(found), np.intp)]

    for part, groups in parts:
        grid = part.layout.grid
        for index, group in enumerate(groups):
            zones, center = part.copies[group.copies].split_by_zone(), grid.get_centers(group.tile)
            rows = np.unique(np.concatenate([find_hosts(z, center, grid.tile_size) for z in zones]))
            arguments = part, scheduler.store, group, index, hosts[rows], has_velocities
            function = partial(_build_group_rows, *arguments, scheduler.backend)
            memory = part.domain.layout.estimate_memory(group.pair_count, 0)
            yield Task(f"{group.record}-galaxies-{index}", function, group.inside_count, memory)


def populate_view(
    scheduler: Scheduler,
    view: LightconeView,
    hosts: ViewHalos,
    domain: LightconeRegion,
    has_velocities: bool,
) -> DomainResult:
    """Run both passes over the snapshots of `view`, whose `hosts` are those around `domain`."""
    host_rows = np.flatnonzero(hosts.mass >= domain.config.min_halo_mass)
    host_rows = host_rows[domain.contains(hosts.position[host_rows])]
    host_r_delta, parts = np.zeros(len(host_rows), np.float32), []
    key_counts = np.zeros(
        (domain.slice_count, len(domain.config.environment.key_edges) - 1), np.int64
    )
    for index, (shell, resolved) in enumerate(zip(view.shells, hosts.resolved_hosts, strict=True)):
        part = SnapshotDomain.from_shell(domain, shell)
        is_member = hosts.shell_index[host_rows] == index
        if part.first_slice == part.stop_slice and not is_member.any():
            continue  # the snapshot fills only the buffer
        rows = host_rows[is_member]
        _, firsts, inverse = np.unique(
            hosts.snapshot_row[rows], return_index=True, return_inverse=True
        )
        queries = hosts.box_position[rows[firsts]], compute_radii(hosts.position[rows])
        name = f"{domain.name}-snapshot{index}"
        keys = measure_snapshot_keys(
            scheduler,
            part,
            shell,
            name,
            *queries,
            resolved,
            hosts.host_spheres[index],
            has_velocities,
        )
        host_r_delta[is_member] = keys.host_r_delta[inverse]
        key_counts += keys.key_counts
        parts.append((part, keys.groups))
    hosts = replace(hosts, resolved_hosts=(), host_spheres=())  # tasks do not need them
    validate_host_densities(domain, hosts[host_rows], host_r_delta, view.source)
    if not key_counts.any():
        raise InputError("no particle lies in this footprint and range of redshift")

    centrals = domain.draw_centrals(hosts, host_rows, host_r_delta)
    summary = KeySummary({}, {}, key_counts, 0, host_rows, host_r_delta)
    deviations = domain.allocate_galaxies(scheduler, summary, hosts, centrals)
    tasks = [
        *_iter_central_tasks(domain, hosts, centrals, has_velocities, scheduler.backend),
        *_iter_group_tasks(scheduler, parts, hosts, has_velocities),
    ]
    scheduler.run_tasks("Placing galaxies", tasks)
    scheduler.store.release({group.record for _, groups in parts for group in groups})
    names = [task.name for task in tasks]
    return DomainResult(names, len(host_rows), len(centrals.host_rows), 0, deviations)
