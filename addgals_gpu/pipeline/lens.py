"""``addgals lens`` and `lens`: open the galaxies and the particles, and check that they agree."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from addgals_gpu import progress
from addgals_gpu.arrays import convert_units
from addgals_gpu.backend import Backend, HostArray, get_backend
from addgals_gpu.catalog import Catalog, Chunk, ChunkedCatalog, get_cosmology
from addgals_gpu.errors import InputError, prefix_errors
from addgals_gpu.io.catalogs.external import open_galaxies
from addgals_gpu.io.catalogs.files import is_catalog
from addgals_gpu.io.catalogs.healpix_directory import read_catalog_footprint
from addgals_gpu.io.files import PathLike
from addgals_gpu.io.hint_validation import require_hints_used
from addgals_gpu.io.hints import NO_HINTS, Hints
from addgals_gpu.io.simulations.lightcone_file import is_built_lightcone
from addgals_gpu.io.simulations.lightcones import ParticleLightcone, is_lightcone, open_lightcone
from addgals_gpu.io.simulations.registry import is_lightcone_table
from addgals_gpu.io.tables.registry import is_path
from addgals_gpu.lensing import sources
from addgals_gpu.photometry.rows import validate_chunk
from addgals_gpu.pipeline.output import OutputTarget
from addgals_gpu.simulation import validate_type
from addgals_gpu.sky.coordinates import compute_radii, compute_unit_vectors
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.sky.footprints import Footprint
from addgals_gpu.sky.margins import MAX_OVERSHOOT, widen_footprint
from addgals_gpu.sky.regions import LightconeReader, Region, join_regions
from addgals_gpu.stages.base import LightconeMatter, create_stage
from addgals_gpu.stages.driver import apply_stages, limit_store_memory
from addgals_gpu.stages.lens import LensStage
from addgals_gpu.tiling.checkpoints import compute_digest, compute_file_digest, open_work_directory
from addgals_gpu.tiling.memory_store import MemoryStore
from addgals_gpu.tiling.resources import MemoryBudget

_COSMOLOGY_TOLERANCE = 5e-4
_MAX_OFFSET = 0.05  # Mpc/h, between a position and its sky coordinates, as in a rounded text file
_MIN_CAP_AREA, _MIN_CAP_RATIO = 100, 4  # of the particles, in square degrees and over the cap's
_SAMPLE_SIZE = 1 << 17
_MISMATCH = "lens galaxies with the lightcone that they were populated from"


def _open_configured_particles(path: Path, schema: Catalog) -> list[LightconeReader]:
    """Open the lightcones of the run configuration `path`, from the observer on."""
    from addgals_gpu.pipeline.config import read_config
    from addgals_gpu.pipeline.populate import create_populate_config, is_lightcone_run
    from addgals_gpu.pipeline.view import open_particle_view

    config, readers, z_min = read_config(path), list[LightconeReader](), 0.0
    populate_config = create_populate_config(**dict(config.galaxies), **dict(config.sky))
    with prefix_errors(path):
        simulations = [section.to_input(config.galaxies.seed) for section in config.simulations]
        if not is_lightcone_run(simulations, populate_config):
            raise InputError("this run populates a snapshot, but lensing requires a lightcone")
    settings = schema.attrs.get("settings", {})
    seeds = settings.get("rotation_seeds", [None] * len(simulations)) if "joins" in settings else []
    for index, simulation in enumerate(simulations):
        file, spec = simulation.particles, simulation.build
        if spec is None:
            extent = {n: getattr(simulation, n) for n in ("input_footprint", "input_redshifts")}
            readers.append(open_lightcone(simulation.particle_path, simulation.hints, **extent))
        elif file is not None and file.exists() and (index or not config.sky.z_min):
            readers.append(open_lightcone(file))
        elif simulation.z_max is None:
            raise InputError(f"{path}: a lightcone that is built from snapshots needs a z_max")
        else:
            if seeds[index : index + 1] == [None] and spec.rotations == "auto":
                spec = spec._replace(rotations="never")  # as decided for the run's own depth
            z_range = z_min, simulation.z_max
            readers.append(open_particle_view(spec, z_range, populate_config.footprint))
        reader = readers[-1]
        z_min = simulation.z_max or reader.region.to_attrs(reader.cosmology)["redshift_range"][1]
    return readers


def _is_configuration(particles: Any) -> bool:
    return is_path(particles) and Path(particles).suffix.lower() in (".yaml", ".yml")


def _is_particle_lightcone(path: Path, hints: Hints) -> bool:
    return is_lightcone(path) or (
        not is_catalog(path) and is_lightcone_table(path, hints, expect_lightcone=True)
    )


def _open_particles(
    particles: Any, schema: Catalog, hints: Hints, extent: dict[str, Any]
) -> list[LightconeReader]:
    """Open one or a list of `particles`: lightcones, their paths, or a run's configuration."""
    items = list(particles) if isinstance(particles, list | tuple) and particles else [particles]
    readers: list[LightconeReader] = []
    for item in items:
        if is_path(item) and not _is_configuration(item):
            if not _is_particle_lightcone(Path(item), hints):
                raise InputError(
                    f"{item} is not a lightcone of particles. If the galaxies are from a run "
                    "that builds one from snapshots, pass that run's YAML file as --particles"
                )
            # A built file states its cosmology; `_join_particles` compares the galaxies' with it.
            is_built = is_built_lightcone(Path(item))
            file_hints = replace(hints, cosmology=None) if is_built else hints
            readers.append(open_lightcone(item, file_hints, **extent))
            continue
        values = extent | {"particle_mass": hints.particle_mass}
        if names := [name for name, value in values.items() if value is not None]:
            option = f"--{names[0].replace('_', '-')} ({names[0]})"
            raise InputError(f"{option} applies only to a file of particles that is opened here")
        if _is_configuration(item):
            readers += _open_configured_particles(Path(item), schema)
        else:
            validate_type(item, ParticleLightcone, "particles", "open_lightcone")
            readers.append(item)
    return readers


def _join_particles(readers: Sequence[LightconeReader], schema: Catalog) -> list[Region]:
    """Return the region that each of `readers` fills, if `schema` has the same cosmology."""
    first, settings = readers[0], schema.attrs.get("settings", {})
    if "cosmology" in schema.attrs:
        cosmology = get_cosmology(schema)
        if difference := first.cosmology.find_difference(cosmology, _COSMOLOGY_TOLERANCE):
            name, value, other_value = difference
            raise InputError(
                f"{schema.source} and {first.source} have different cosmologies: {name} is "
                f"{other_value:.6g} and {value:.6g}; {_MISMATCH}"
            )
    joins = settings.get("joins", [])
    stops = joins if len(joins) == len(readers) - 1 else [None] * (len(readers) - 1)
    footprint = min((reader.region.footprint for reader in readers), key=lambda f: f.fraction)
    return join_regions(readers, footprint, None, [*stops, None])


class _SourceScan:
    """Validates the galaxies against the particles' `regions`, and finds their extent."""

    def __init__(
        self, catalog: ChunkedCatalog, readers: Sequence[LightconeReader], regions: Sequence[Region]
    ) -> None:
        self._schema, self._readers, self._regions = catalog.schema, readers, regions
        attrs, self._footprint = self._schema.attrs, regions[0].footprint
        self._max_distance = readers[-1].region.far * 1.001 + readers[-1].region.buffer
        self._far = min(attrs.get("distance_range", [math.inf])[-1], regions[-1].far)
        self._margin = sources.estimate_max_deflection(self._far)
        # The catalogue's own footprint, and with a margin, for as long as that has all galaxies:
        self._stated: tuple[Footprint, Footprint] | None = None
        with suppress(InputError):
            stated = self._footprint
            if attrs.get("footprint") != str(stated):
                stated = read_catalog_footprint(self._schema)
            self._stated = stated, widen_footprint(stated, self._margin)
        self._covered = None  # a footprint whose galaxies need no further test
        if self._stated is not None and self._footprint.covers_footprint(self._stated[0]):
            self._covered = self._stated[0]
        self._cap, self._samples = sources.EnclosingCap(), list[HostArray]()
        self._stride = catalog.row_count // _SAMPLE_SIZE + 1
        names = sources.list_coordinate_columns(self._schema)
        names += ["particle_id"] * ("particle_id" in self._schema and "position" in names)
        with progress.track_step("Checking the galaxies", catalog.row_count) as advance:
            for rows, chunk in catalog.report_progress(advance).enumerate_chunks(names):
                self._add_chunk(chunk, rows.start)

    def _add_chunk(self, chunk: Chunk, first_row: int) -> None:
        schema, cosmology = self._schema, self._readers[0].cosmology
        validate_chunk({n.removesuffix("_true"): v for n, v in chunk.items()}, schema, first_row)
        columns = sources.compute_true_columns(chunk, cosmology)
        position, distance = columns["position"], compute_radii(columns["position"])
        ra, dec = columns["ra_true"], columns["dec_true"]
        direction = compute_unit_vectors(ra, dec)
        offsets = compute_radii(position - distance[:, None] * direction)
        if (is_offset := offsets > _MAX_OFFSET + 1e-4 * distance).any():
            raise InputError(
                f"{schema.source}: the position of row {first_row + is_offset.argmax():,} is not "
                "in the direction of its ra and dec; positions must be relative to the observer"
            )
        if (far := float(distance.max())) > self._max_distance:
            table, last = get_distance_table(cosmology), self._readers[-1]
            raise InputError(
                f"{schema.source} has galaxies at {far:.5g} Mpc/h, but {last.source} ends at "
                f"{last.region.far:.5g} Mpc/h (z = {table.compute_redshift(last.region.far):.4g}), "
                f"and so lacks matter that lenses them; {_MISMATCH}"
            )
        if self._covered is not None:
            direction = direction[~self._covered.contains(direction)]
        outside = direction[~self._footprint.contains(direction)]
        tolerance = math.radians(MAX_OVERSHOOT * self._margin)
        if (self._footprint.compute_edge_angle(outside) < -tolerance).any():
            raise InputError(
                f"{schema.source} has galaxies outside {self._footprint}, the footprint of "
                f"{self._readers[0].source}; {_MISMATCH}"
            )
        self._far = far if far > self._far * (1 + 1e-6) else self._far
        if self._stated is not None and not self._stated[1].contains(direction).all():
            self._stated = None
        self._cap.add_angles(ra, dec)
        if "particle_id" in chunk:
            rows = np.flatnonzero(chunk["particle_id"] >= 0)[:: self._stride]
            self._samples.append(position[rows])

    def validate_particles(self) -> None:
        """Reject particles that do not include those on which the galaxies were placed."""
        if not self._samples or self._schema.attrs.get("foreign"):
            return
        sample = np.concatenate(self._samples)
        distance = compute_radii(sample)
        for reader, region in zip(self._readers, self._regions, strict=True):
            is_member = (distance >= region.near) & (distance < region.far)
            # Lightcones with different rotations can agree near the observer.
            median = np.median(distance[is_member]) if is_member.any() else 0
            if not sources.has_particles_at(reader, sample[is_member & (distance >= median)]):
                raise InputError(
                    f"{self._schema.source} is from another lightcone than {reader.source}, which "
                    f"has no particles at its galaxies: the simulation, the observer or the seed "
                    f"of the rotations differs; {_MISMATCH}"
                )

    def select_regions(self) -> tuple[list[Region], Footprint]:
        """Return regions that contain the unlensed galaxies, and the catalogue's footprint."""
        footprint, cap = self._footprint, self._cap.to_footprint()
        if self._stated is not None:
            footprint, wide = self._stated
        elif footprint.area > max(_MIN_CAP_AREA, _MIN_CAP_RATIO * cap.area):
            footprint = wide = cap
        else:
            wide = widen_footprint(footprint, MAX_OVERSHOOT * self._margin)
        return sources.resize_regions(self._regions, wide, self._far), footprint


def _open_inputs(
    galaxies: Any, particles: Any, hints: Hints, extent: dict[str, Any]
) -> tuple[ChunkedCatalog, list[LightconeReader]]:
    with require_hints_used(hints):
        catalog = open_galaxies(galaxies, hints, requires_magnitude=False)
        if "box_size" in catalog.schema.attrs and "footprint" not in catalog.schema.attrs:
            raise InputError(
                f"{catalog.schema.source} is a periodic box, but lensing requires the galaxies "
                "of a lightcone; `addgals lightcone` makes one"
            )
        return catalog, _open_particles(particles, catalog.schema, hints, extent)


def _find_matter(
    catalog: ChunkedCatalog, readers: Sequence[LightconeReader], backend: Backend, max_bytes: float
) -> LightconeMatter:
    """Validate `catalog` against `readers`, and return the part of those that lenses it."""
    scan = _SourceScan(catalog, readers, _join_particles(readers, catalog.schema))
    scan.validate_particles()
    regions, footprint = scan.select_regions()
    return LightconeMatter(readers[: len(regions)], regions, footprint, backend, max_bytes)


def run_lens(
    galaxies: Path,
    output: Path,
    *,
    particles: Sequence[Path],
    input_footprint: str | None,
    input_redshifts: str | None,
    hints: Hints,
    backend: str | Backend,
    memory: str | None,
    overwrite: bool,
    **options: Any,
) -> None:
    """Write the lensed `galaxies` to `output`. The same command resumes an interrupted one."""
    backend, stage = get_backend(backend), create_stage(LensStage, **options)
    assert isinstance(stage, LensStage)
    extent = {"input_footprint": input_footprint, "input_redshifts": input_redshifts}
    catalog, readers = _open_inputs(galaxies, particles, hints, extent)
    target = OutputTarget.from_schema(output, catalog.schema, overwrite=overwrite)
    target.validate(galaxies, *particles, *(file for reader in readers for file in reader.files))
    budget, stage.input_files = MemoryBudget(memory, backend), catalog.schema.files
    matter = _find_matter(catalog, readers, backend, budget.max_task_bytes)
    stage.attach_matter(matter, target.stem, overwrite)
    inputs = compute_file_digest(catalog.schema.files), hints
    stage.fingerprint = compute_digest([stage.fingerprint, inputs])  # it names the records
    resolved = output.resolve()
    directory = resolved.with_name(f"{resolved.name}.lens.work")
    with open_work_directory(directory, {"the command": "lens"}, restart=False) as disk:
        limit_store_memory(store := MemoryStore(disk), budget, stage)
        target.write(apply_stages([stage], catalog, backend, (), resolved.parent, store))


def lens(
    galaxies: Any,
    particles: Any,
    *,
    method: str = LensStage.method,
    resolution: float | None = None,
    shell_width: float | None = None,
    geometry: str = LensStage.geometry,
    alignment_amplitude: float = LensStage.alignment_amplitude,
    map_redshifts: float | Sequence[float] = (),
    map_prefix: PathLike | None = None,
    overwrite: bool = False,
    hints: Hints = NO_HINTS,
    backend: str | Backend = "auto",
    memory: float | str | None = None,
) -> Catalog:
    """Return `galaxies` with ``kappa``, ``gamma1``, ``gamma2``, ``magnification`` and ``rotation``.

    ``ra`` and ``dec``, and any sizes and ellipticities, are lensed; ``ra_true`` and ``dec_true``
    are not. `galaxies` is a lightcone's catalogue, or any table or file with positions, or with
    ra, dec and a redshift. `particles` is the result of `open_lightcone` or its path, a list of
    joined ones, or the YAML file of the run that made `galaxies`. `hints` supply what the files
    do not declare.

    `method` is ``"rays"`` or ``"born"``. The `resolution`, in arcmin, follows by default from the
    particle density, and ``attrs["lensing"]["min_angle"]`` is the smallest trusted angle. Planes
    are `shell_width` Mpc/h apart. `geometry` is ``"auto"``, ``"field"``, which `backend` computes,
    or ``"sphere"``. An `alignment_amplitude` adds the NLA shears ``gamma1_ia`` and ``gamma2_ia``.
    A resolution that needs more than the `memory` limit, such as ``"8GB"``, is rejected.

    For each of `map_redshifts`, such as 0.5, a convergence map is written to `map_prefix` followed
    by ``_kappa_z0.5.fits``. `overwrite` permits replacing those files.
    """
    backend = get_backend(backend)
    redshifts = np.ravel(convert_units(map_redshifts, "map_redshifts")).tolist()
    stage = LensStage(method, resolution, shell_width, geometry, alignment_amplitude, redshifts)
    if bool(redshifts) != (map_prefix is not None):
        raise InputError("map_redshifts and map_prefix, which names the maps' files, go together")
    catalog, readers = _open_inputs(galaxies, particles, hints, {})
    stage.input_files = catalog.schema.files
    matter = _find_matter(catalog, readers, backend, MemoryBudget(memory, backend).max_task_bytes)
    stage.attach_matter(matter, None if map_prefix is None else Path(map_prefix), overwrite)
    return apply_stages([stage], catalog, backend).collect()
