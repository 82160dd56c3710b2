"""Open snapshots and their halo lists as a lightcone that is populated without being written."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from addgals_gpu.catalog import Chunk
from addgals_gpu.galaxies.config import PopulateConfig
from addgals_gpu.galaxies.view import ViewHalos
from addgals_gpu.halos.masses import select_hosts
from addgals_gpu.io.hint_validation import require_hints_used
from addgals_gpu.io.simulations.halo_columns import concatenate_in_place
from addgals_gpu.pipeline.lightcone import LightconeSpec, PlacedHalos, SnapshotSet, place_halos
from addgals_gpu.simulation import Halos
from addgals_gpu.sky.view import LightconeView


def open_particle_view(
    spec: LightconeSpec, z_range: tuple[float, float], footprint: Any
) -> LightconeView:
    """Return the particles of `open_view`, without placing copies of the halos."""
    with require_hints_used(spec.hints):
        view, paths = SnapshotSet.from_spec(spec, footprint or "full", z_range).create_view()
        for _ in place_halos(view, paths, spec):
            pass  # it makes a shell's particles follow their hosts across seams
    return view


def open_view(
    spec: LightconeSpec, z_range: tuple[float, float], config: PopulateConfig
) -> tuple[LightconeView, ViewHalos]:
    """Return the lightcone of `spec` in the footprint of `config`, and its host halos.

    The halos have the IDs that ``addgals lightcone`` gives them.
    """
    resolved_hosts, host_spheres, schemas = [], [], list[Halos]()

    def iter_host_columns(shells: Iterator[PlacedHalos]) -> Iterator[Chunk]:
        for index, (halos, spheres, placed) in enumerate(shells):
            for rows, columns in placed:
                origins = {
                    "shell_index": np.full(len(rows), index, np.uint16),
                    "snapshot_row": rows,
                    "box_position": halos.position[rows],
                }
                host_rows = np.flatnonzero(columns["is_host"])
                yield {name: v.take(host_rows, axis=0) for name, v in (columns | origins).items()}
            # Only the classes depend on hosts outside the lightcone.
            schemas.append(halos[np.empty(0, np.intp)])  # a slice would retain the arrays
            hosts = halos if config.environment.uses_classes else schemas[-1]
            if hosts.mass_definition == config.model.mass_definition:  # so as to copy few rows
                hosts = hosts[np.flatnonzero(hosts.mass >= config.min_halo_mass)]
            hosts = select_hosts(hosts, config.model.mass_definition)
            resolved_hosts.append(hosts[hosts.mass >= config.min_halo_mass])
            host_spheres.append(spheres)

    with require_hints_used(spec.hints):
        view, paths = SnapshotSet.from_spec(spec, config.footprint or "full", z_range).create_view()
        chunks = iter_host_columns(place_halos(view, paths, spec))
        columns: dict[str, Any] = concatenate_in_place(chunks, next(chunks))
    return view, ViewHalos(
        **columns,
        resolved_hosts=tuple(resolved_hosts),
        host_spheres=tuple(host_spheres),
        mass_definition=schemas[-1].mass_definition,
        cosmology=view.cosmology,
        files=tuple(file for schema in schemas for file in schema.files),
    )
