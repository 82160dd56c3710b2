"""``addgals lightcone``: open snapshots as a lightcone, and write it or reuse a written one."""

import itertools
import logging
import math
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from addgals_gpu import defaults, progress
from addgals_gpu.arrays import validate_array, validate_integer, validate_number
from addgals_gpu.backend import CPU_BACKEND, HostArray
from addgals_gpu.catalog import Chunk
from addgals_gpu.errors import InputError
from addgals_gpu.halos.anchors import HostSpheres
from addgals_gpu.halos.masses import compute_halo_radius, convert_masses
from addgals_gpu.halos.membership import find_hosts
from addgals_gpu.io.checksums import compute_hdf5_checksum, is_reusable
from addgals_gpu.io.files import PathLike, open_hdf5, remove_stale_temporaries, validate_output_file
from addgals_gpu.io.footprints import parse_footprint
from addgals_gpu.io.hint_validation import defer_hint_conflicts, require_hints_used
from addgals_gpu.io.hints import NO_HINTS, Hints
from addgals_gpu.io.simulations.lightcone_file import (
    FINGERPRINT_ATTRIBUTE,
    LightconeWriter,
    is_built_lightcone,
    open_lightcone_writer,
)
from addgals_gpu.io.simulations.lightcones import ParticleLightcone, open_lightcone
from addgals_gpu.io.simulations.registry import open_particles, read_halos_without_properties
from addgals_gpu.simulation import Halos, SnapshotReader, attach_snapshot_header
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.sky.footprints import Footprint
from addgals_gpu.sky.regions import Region
from addgals_gpu.sky.replication import Replication, Shell, assign_shells
from addgals_gpu.sky.transforms import Realization
from addgals_gpu.sky.view import LightconeView
from addgals_gpu.tiling.checkpoints import compute_digest, compute_file_digest, open_work_directory

_HALO_CHUNK_SIZE = 1 << 18
_MAX_BUFFER = 200.0  # Mpc/h
_MAX_EPOCH_OFFSET = 0.15  # in ln(1 + z); a snapshot that is used farther away causes a warning

_log = logging.getLogger(__name__)


def _to_paths(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths))


def _validate_same_simulation(readers: Sequence[SnapshotReader]) -> None:
    for first, second in itertools.pairwise(readers):
        if math.isclose(1 + first.redshift, 1 + second.redshift, rel_tol=1e-6):
            raise InputError(
                f"{first.source} and {second.source} are both at z = {first.redshift:.5g}; "
                "name each snapshot once, by one part or its directory"
            )
        names = ["box_size", "cosmology", "has_velocities"]
        if not math.isclose(first.particle_mass, second.particle_mass, rel_tol=1e-4):
            names.append("particle_mass")
        for name in names:
            if (value := getattr(first, name)) != getattr(second, name):
                raise InputError(
                    f"{first.source} has {name} = {value}, but {second.source} has "
                    f"{getattr(second, name)}: the snapshots must come from one simulation"
                )


def _validate_disk_space(output: Path, region: Region, snapshot: SnapshotReader) -> None:
    # Two lower bounds on the buffered volume: the core extended radially, and one line of sight.
    near, far = max(region.near - region.buffer, 0), region.far + region.buffer
    capsule = math.pi * region.buffer**2 * (region.far - region.near + 4 / 3 * region.buffer)
    volume = max(Region(region.footprint, near, far).volume, capsule)
    count = snapshot.count * volume / snapshot.box_size**3
    required_bytes = count * (32 if snapshot.has_velocities else 20)
    free_bytes = shutil.disk_usage(output.resolve().parent).free
    if required_bytes > free_bytes:
        raise InputError(
            f"{output}: about {count:.3g} particles need more than {required_bytes / 1e9:,.1f} GB, "
            f"but its disk has {free_bytes / 1e9:,.1f} GB free"
        )


def _warn_about_epoch_range(snapshot: SnapshotReader, shell: Shell, region: Region) -> None:
    bounds = np.clip(shell[:2], region.near, region.far)
    redshifts = get_distance_table(snapshot.cosmology).compute_redshift(bounds)
    offset = np.abs(np.log1p(redshifts) - math.log1p(snapshot.redshift)).max()
    if bounds[0] < bounds[1] and offset > _MAX_EPOCH_OFFSET:
        _log.warning(
            "the snapshot at z = %.3g is used for z = %.3g to %.3g; more snapshots would follow "
            "the growth of structure better",
            *(snapshot.redshift, *redshifts),
        )


def _read_snapshot_halos(path: Path, snapshot: SnapshotReader, spec: "LightconeSpec") -> Halos:
    """Read and correct a snapshot's halos. Add the radii and host flags, which need its header."""
    attach_header = partial(attach_snapshot_header, particles=snapshot)
    if spec.correction is None:
        halos = attach_header(read_halos_without_properties(path, spec.hints, particles=snapshot))
    else:
        from addgals_gpu.pipeline.correction import read_corrected_halos

        inputs = spec.correction, path, spec.hints, snapshot
        halos = read_corrected_halos(*inputs, CPU_BACKEND, attach_header)
    if (radius := halos.radius) is None:
        epoch = snapshot.cosmology, snapshot.redshift
        radius = compute_halo_radius(halos.mass, halos.mass_definition, *epoch)
    if (is_host := halos.is_host) is None:
        is_host = find_hosts(halos.position, radius, snapshot.box_size)
    return replace(halos, radius=radius, is_host=is_host)


class LightconeSpec(NamedTuple):
    """The arguments of `build_lightcone` that concern the simulation."""

    snapshots: list[Path]
    halos: list[Path]
    observer: tuple[float, float, float] = defaults.OBSERVER
    buffer: float = defaults.BUFFER
    hints: Hints = NO_HINTS
    rotations: str = defaults.ROTATIONS
    seed: int = defaults.SEED
    correction: Path | None = None  # the model that corrects the halos of each snapshot

    def create_realization(self, region: Region, snapshot: SnapshotReader) -> Realization:
        """Validate the observer and the rotations, and decide whether `region` has rotations."""
        h = snapshot.cosmology.h
        observer = validate_array(self.observer, "the observer's position", unit="Mpc/h", h=h)
        if observer.shape != (3,):
            raise InputError(f"the observer's position must be 3 numbers, not {len(observer)}")
        if (mode := str(self.rotations).lower()) not in ("auto", "always", "never"):
            raise InputError(f"rotations must be auto, always or never, not {self.rotations!r}")
        seed = validate_integer(self.seed, "the seed", 0)
        if mode == "never" or (mode == "auto" and region.far - region.near <= snapshot.box_size):
            return Realization(observer.astype(float))
        return Realization(observer.astype(float), seed, transforms_first_zone=mode == "always")

    def open_snapshots(self) -> list[SnapshotReader]:
        """Open the snapshots. A hint that contradicts them may apply to the halo lists."""
        with defer_hint_conflicts(self.hints, validate=False):
            return [open_particles(path, self.hints) for path in self.snapshots]

    def list_files(self, snapshots: list[SnapshotReader]) -> list[Path]:
        """Return the files of the opened `snapshots`, the halo lists and their correction."""
        files = [*(file for snapshot in snapshots for file in snapshot.files), *self.halos]
        return files if self.correction is None else [*files, self.correction]


class PlacedHalos(NamedTuple):
    """A snapshot's halo list, and its copies in a lightcone."""

    halos: Halos
    spheres: HostSpheres | None  # None if the lightcone has no seams
    chunks: Iterator[tuple[HostArray, Chunk]]  # rows of `halos`, and their columns in the lightcone


def _iter_placed_chunks(
    halos: Halos, replication: Replication
) -> Iterator[tuple[HostArray, HostArray, HostArray]]:
    """Yield chunks of rows of `halos`, with their positions and velocities in the lightcone."""
    empty = np.empty((0, 3), np.float32)
    yield np.empty(0, np.intp), empty, empty  # so that the columns always exist
    copies = replication.place_copies(halos.position, halos.velocity, by_crossing=True)
    for _, rows, position, velocity in copies:
        assert velocity is not None
        for start in range(0, len(rows), _HALO_CHUNK_SIZE):
            chunk = slice(start, start + _HALO_CHUNK_SIZE)
            yield rows[chunk], position[chunk], velocity[chunk]


def place_halos(
    view: LightconeView, paths: Sequence[Path], spec: LightconeSpec
) -> Iterator[PlacedHalos]:
    """Yield the halos of each shell of `view` from its entry in `paths`, with consecutive IDs.

    Each shell's chunks must be read before the next's. From then on, the shell's particles follow
    their hosts across seams.
    """
    row_count, definition = 0, ""

    def iter_chunks(halos: Halos, replication: Replication) -> Iterator[tuple[HostArray, Chunk]]:
        nonlocal row_count
        assert halos.radius is not None
        assert halos.is_host is not None
        for rows, position, velocity in _iter_placed_chunks(halos, replication):
            columns = {
                "id": np.arange(row_count, row_count := row_count + len(rows), dtype=np.int64),
                "position": position,
                "velocity": velocity,
                "mass": halos.mass[rows],
                "radius": halos.radius[rows],
                "is_host": halos.is_host[rows],
            }
            yield rows, columns

    for (snapshot, replication, _), path in zip(view.shells, paths, strict=True):
        halos = _read_snapshot_halos(path, snapshot, spec)
        # CompaSO's overdensity changes with the epoch, and a lightcone has one definition.
        if halos.mass_definition != (definition := definition or halos.mass_definition):
            epoch = snapshot.cosmology, snapshot.redshift
            mass = convert_masses(halos.mass, halos.mass_definition, definition, *epoch)
            radius = compute_halo_radius(mass, definition, *epoch)
            halos = replace(halos, mass=mass, radius=radius, mass_definition=definition)
        spheres = None
        if view.rotation_seed is not None:
            spheres = HostSpheres.from_halos(halos, snapshot.box_size)
            replication.compute_anchors = spheres.compute_anchors
        yield PlacedHalos(halos, spheres, iter_chunks(halos, replication))


def _write_halos(writer: LightconeWriter, shells: Iterator[PlacedHalos], output: Path) -> None:
    row_count = 0
    for halos, _, chunks in shells:
        validate_output_file(output, overwrite=True, inputs=halos.files)
        for rows, columns in chunks:
            redshift = np.full(len(rows), halos.redshift)
            origin = {"snapshot_id": halos.id[rows], "snapshot_redshift": redshift}
            writer.append_rows(columns | origin, "halos")
            row_count += len(rows)
        writer.set_mass_definition(halos.mass_definition)
    _log.info("Placed %s halos", f"{row_count:,}")


def _write_particles(writer: LightconeWriter, view: LightconeView) -> int:
    """Write the particles of `view` and the table of copies. Return the particle count."""
    row_count = writer.write_particles(view.iter_columns())
    for shell in view.shells:
        copies = shell.replication.copies
        table = {
            "snapshot_redshift": np.full(len(copies), shell.snapshot.redshift),
            "shift": copies.shifts,
            "first_id": shell.get_first_ids(),
            "rotation": copies.rotations.reshape(-1, 9),
            "seams": np.maximum(copies.seams, 0),
        }
        writer.append_rows(table, "copies")
    return row_count


class SnapshotSet(NamedTuple):
    """The validated snapshots of a simulation, nearest first, and the region that they fill."""

    pairs: list[tuple[SnapshotReader, Path | None]]  # a snapshot and its halo list
    region: Region
    realization: Realization

    @classmethod
    def from_spec(cls, spec: LightconeSpec, footprint: Any, z_range: Any) -> "SnapshotSet":
        """Open the snapshots of `spec`, for a lightcone in `footprint` and `z_range`."""
        readers = [open_particles(path, spec.hints) for path in spec.snapshots]
        if not readers or len(spec.halos) not in (0, len(readers)):
            raise InputError(
                f"there are {len(readers)} snapshots and {len(spec.halos)} halo lists; "
                "give one --halos for each snapshot, in the same order"
            )
        if spec.correction is not None and not spec.halos:
            raise InputError(f"the correction {spec.correction} needs a halo list per snapshot")
        cosmology, h = readers[0].cosmology, readers[0].cosmology.h
        buffer = validate_number(spec.buffer, "the buffer", unit="Mpc/h", h=h)
        if not 0 <= buffer <= _MAX_BUFFER:
            raise InputError(
                f"the buffer must be 0 or more, up to {_MAX_BUFFER:g} Mpc/h, not {buffer:g}"
            )
        pairs = sorted(itertools.zip_longest(readers, spec.halos), key=lambda p: p[0].redshift)
        _validate_same_simulation([snapshot for snapshot, _ in pairs])
        z_min, z_max = z_range
        region = Region.from_redshifts(parse_footprint(footprint), z_min, z_max, cosmology, buffer)
        realization = spec.create_realization(region, readers[0])
        if realization.seed is None and spec.seed != defaults.SEED:
            _log.info(
                "The box is not rotated, so the seed %d does not change the density field; "
                "it would with rotations 'always'",
                spec.seed,
            )
        return cls(pairs, region, realization)

    def create_view(self) -> tuple[LightconeView, list[Path]]:
        """Return the view of the snapshots whose shells overlap the region, and their halos."""
        (pairs, region, realization), first = self, self.pairs[0][0]
        used, halo_paths = [], []
        with progress.track_step("Laying out copies of the box"):
            shells = assign_shells([snapshot.redshift for snapshot, _ in pairs], first.cosmology)
            near, far = region.near - region.buffer, region.far + region.buffer
            for (snapshot, path), shell in zip(pairs, shells, strict=True):
                if shell.near < far and shell.far > near:
                    used.append((snapshot, Replication(region, shell, first.box_size, realization)))
                    halo_paths += [] if path is None else [path]
                    _warn_about_epoch_range(snapshot, shell, region)
                else:
                    _log.info(
                        "%s, at z = %.3g, is not read: other snapshots are nearer to this range",
                        *(snapshot.source, snapshot.redshift),
                    )
        if (ratio := region.volume / first.box_size**3) > 1:
            _log.info("The lightcone has %.3g times the box's volume, so structures repeat", ratio)
        if realization.seed is not None:
            _log.info(
                "The box is rotated and shifted every %g Mpc/h of distance, with the seed %d",
                *(first.box_size, realization.seed),
            )
        return LightconeView(region, used), halo_paths


def build_lightcone(
    snapshots: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    z_max: float,
    z_min: float = 0.0,
    halos: PathLike | Sequence[PathLike] = (),
    footprint: Any = "full",
    observer: Any = defaults.OBSERVER,
    buffer: float = defaults.BUFFER,
    rotations: str = defaults.ROTATIONS,
    seed: int = defaults.SEED,
    correction: PathLike | None = None,
    hints: Hints = NO_HINTS,
    overwrite: bool = False,
    mark: str | None = None,
) -> ParticleLightcone:
    """Write to the HDF5 file `output` the lightcone of an `observer` (Mpc/h) in the periodic box.

    Each distance is taken from the one of `snapshots` that is nearest in time. `halos` names a halo
    list for each snapshot, in the same order. The file contains everything within `buffer` Mpc/h
    of `footprint` from `z_min` to `z_max`. `hints` supply metadata that the files lack, `overwrite`
    replaces an existing file, and `mark` is stored in the attribute ``built_from``.

    `rotations` says when the box is rotated, reflected and shifted anew in each box size of
    distance, as `seed` determines: ``"always"``, ``"never"``, or with ``"auto"`` if the lightcone
    is deeper than the box, and then only beyond the first box size.

    `correction` names a model from `write_correction`, which is applied to each halo list.
    """
    with ExitStack() as hint_check:
        hint_check.enter_context(require_hints_used(hints))
        output = Path(output)
        spec = LightconeSpec(
            _to_paths(snapshots), _to_paths(halos), observer, buffer, hints, rotations, seed
        )
        spec = spec._replace(correction=None if correction is None else Path(correction))
        if output.suffix.lower() not in (".h5", ".hdf5"):
            raise InputError(f"{output}: a lightcone is written as .h5 or .hdf5")
        opened = SnapshotSet.from_spec(spec, footprint, (z_min, z_max))
        region, readers = opened.region, [snapshot for snapshot, _ in opened.pairs]
        inputs = [*spec.snapshots, *spec.list_files(readers), *region.footprint.files]
        validate_output_file(output, overwrite=overwrite, inputs=inputs)
        remove_stale_temporaries(output)  # before the free disk space is measured
        _validate_disk_space(output, region, first := readers[0])

        view, halo_paths = opened.create_view()
        attrs = {
            "particle_mass": first.particle_mass,
            "mean_density": first.count * first.particle_mass / first.box_size**3,
            "simulation_box_size": first.box_size,
            "observer": opened.realization.observer,
            "shell_edges": np.array(view.shell_edges),
            "shell_redshifts": np.array(view.shell_redshifts),
        }
        if view.rotation_seed is not None:
            attrs["rotation_seed"] = view.rotation_seed
        cosmology = first.cosmology
        with open_lightcone_writer(output, region, cosmology, attrs, overwrite, mark) as writer:
            if halo_paths:  # before the particles, so that an invalid list fails early
                _write_halos(writer, place_halos(view, halo_paths, spec), output)
            hint_check.close()  # all inputs are open
            row_count = _write_particles(writer, view)
            if not row_count:
                raise InputError("no particle lies in this footprint and range of redshift")
    _log.info("Placed %s particles", f"{row_count:,}")
    return open_lightcone(output)


def open_or_build_lightcone(
    path: Path,
    spec: LightconeSpec,
    footprint: Footprint,
    z_range: tuple[float, float],
    *,
    overwrite: bool,
    dry_run: bool,
) -> ParticleLightcone:
    """Return the lightcone at `path`, after building it unless it has the same inputs already.

    A `dry_run` builds nothing: it returns a reader without shards, whose count is an estimate.
    """
    snapshots = spec.open_snapshots()
    first, files = snapshots[0], spec.list_files(snapshots)
    region = Region.from_redshifts(footprint, *z_range, first.cosmology, spec.buffer)
    settings = [spec.observer, spec.buffer, spec.hints, str(footprint), z_range, path.name]
    if (realization := spec.create_realization(region, first)).seed is not None:
        settings += realization[1:]
    fingerprint = compute_digest([compute_file_digest(files), tuple(settings)])
    if is_built_lightcone(path):
        with open_hdf5(path) as file:
            attrs = dict(file.attrs)
        if attrs.get(FINGERPRINT_ATTRIBUTE) == fingerprint and (
            dry_run or is_reusable(path, attrs, lambda: compute_hdf5_checksum(path), overwrite)
        ):
            _log.info("Using %s, which is already built", path)
            return open_lightcone(path)
        if not overwrite:
            raise InputError(
                f"{path} was built from other snapshots or settings, or by an earlier release; "
                "pass --overwrite to replace it"
            )
    elif path.exists():
        raise InputError(f"{path} is not a lightcone that was built here; choose another name")
    validate_output_file(path, overwrite=overwrite, inputs=[*spec.snapshots, *files])
    if dry_run:
        return ParticleLightcone(
            count=round(region.volume * first.cosmology.mean_density / first.particle_mass),
            particle_mass=first.particle_mass,
            cosmology=first.cosmology,
            region=region,
            has_velocities=True,
            files=(path,),
            rotation_seed=realization.seed,
            shards=(),
        )
    arguments = spec._asdict()
    arguments.update(footprint=footprint, z_min=z_range[0], z_max=z_range[1])
    # The lock prevents a second run from building the same file.
    with open_work_directory(path.with_name(f"{path.name}.work"), {}, restart=False):
        return build_lightcone(output=path, overwrite=overwrite, mark=fingerprint, **arguments)
