"""The commands ``correct train``, ``correct apply`` and ``correct report``, on files."""

import logging
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from addgals_gpu import defaults
from addgals_gpu.backend import Backend, HostArray, get_backend
from addgals_gpu.correction.apply import build_corrected_halos, iter_predictions
from addgals_gpu.correction.features import HALO_CHUNK_SIZE, ChunkedHalos
from addgals_gpu.correction.training import select_resolved_halos, train_correction
from addgals_gpu.density.box_coverage import validate_array_coverage
from addgals_gpu.halos.catalogs import create_halo_catalog
from addgals_gpu.io.catalogs.files import is_catalog, validate_catalog_format
from addgals_gpu.io.corrections import read_correction, write_correction
from addgals_gpu.io.files import validate_output_file, write_file_atomically
from addgals_gpu.io.hint_validation import require_hints_used
from addgals_gpu.io.hints import NO_HINTS, Hints
from addgals_gpu.io.models import validate_model_path
from addgals_gpu.io.simulations.halo_columns import collect_columns, get_array_fields
from addgals_gpu.io.simulations.halos import open_halo_catalog, write_halos
from addgals_gpu.io.simulations.registry import open_particles, read_halos
from addgals_gpu.simulation import Halos, SnapshotReader

_log = logging.getLogger(__name__)


def _read_box_halos(path: Path, hints: Hints) -> Halos:
    """Read the halos in `path`, and reject another program's list that does not fill its box."""
    halos = read_halos(path, hints)
    if halos.box_size and not is_catalog(path):
        validate_array_coverage(halos.position, halos.box_size, halos.source)
    return halos


def _open_chunked_halos(path: Path, hints: Hints) -> ChunkedHalos:
    """Open the halos in `path`. A catalogue of this program stays on disk."""
    if not is_catalog(path):
        return ChunkedHalos.from_halos(_read_box_halos(path, hints))
    file = open_halo_catalog(path, hints)
    return ChunkedHalos(file.schema, file.row_count, file.iter_chunks)


class ResolutionPair(NamedTuple):
    """The halo files of two resolutions. The `hints` apply to both, except the particle mass."""

    low: Path
    high: Path
    hints: Hints = NO_HINTS
    high_particle_mass: float | None = None

    def read_halos(self, output: Path, overwrite: bool, min_members: int) -> tuple[Halos, Halos]:
        """Validate `output`; read `low`, and the halos of `high` with `min_members` particles."""
        validate_output_file(output, overwrite=overwrite, inputs=[self.low, self.high])
        high_hints = replace(self.hints, particle_mass=self.high_particle_mass)
        with require_hints_used(self.hints):
            halos = _open_chunked_halos(self.high, high_hints)
            high = select_resolved_halos(chain([halos.schema], halos.iter_chunks()), min_members)
            del halos
            low = _read_box_halos(self.low, self.hints)
        validate_output_file(output, overwrite=overwrite, inputs=low.files + high.files)
        return low, high


def run_correction_training(
    pairs: ResolutionPair | list[ResolutionPair],
    output: Path,
    *,
    backend: str | Backend,
    overwrite: bool,
    **options: Any,
) -> None:
    """Run `train_correction` with `options` on `pairs`, and write the model to `output`."""
    validate_model_path(output)
    pairs = pairs if isinstance(pairs, list) else [pairs]
    paths = [path for pair in pairs for path in (pair.low, pair.high)]
    validate_output_file(output, overwrite=overwrite, inputs=paths)
    backend = get_backend(backend)
    min_members = options.get("min_members", defaults.MATCH_MIN_MEMBERS)
    # Both arguments draw from one iterator in turn, so each pair is read only when it is matched.
    halos = chain.from_iterable(pair.read_halos(output, overwrite, min_members) for pair in pairs)
    model = train_correction(halos, halos, backend=backend, **options)
    write_correction(model, output, overwrite=overwrite)


def read_corrected_halos(
    model_path: Path,
    path: Path,
    hints: Hints,
    snapshot: SnapshotReader,
    backend: Backend,
    prepare: Callable[[Halos], Halos] = lambda halos: halos,
) -> Halos:
    """Return the halos in `path` corrected by the model in `model_path`, without properties.

    `prepare` is applied to the halos before the correction. A catalogue of this program that states
    its box is streamed, so the features of only one chunk are in memory.
    """
    file = open_halo_catalog(path, hints) if is_catalog(path) else None
    if file is None or file.schema.box_size is None:
        low = ChunkedHalos.from_halos(prepare(read_halos(path, hints, particles=snapshot)))
    else:
        low = ChunkedHalos(
            prepare(file.schema), file.row_count, lambda: map(prepare, file.iter_chunks())
        )
    model = read_correction(model_path)
    masses = deque(prediction.kept_mass for prediction in iter_predictions(model, low, backend))
    schema = build_corrected_halos(model, low.schema, np.zeros(0, np.float32))
    chunks = (build_corrected_halos(model, chunk, masses.popleft()) for chunk in low.iter_chunks())
    empty = get_array_fields(schema)
    columns: dict[str, Any] = collect_columns(map(get_array_fields, chunks), empty, schema.source)
    return replace(schema, **columns, properties={}, files=(*schema.files, model_path))


def _allocate_on_disk(directory: Path, shape: tuple[int, int], dtype: Any) -> HostArray:
    """Return an array of `shape` and `dtype` that is mapped to an unnamed file in `directory`."""
    with tempfile.TemporaryFile(dir=directory) as file:
        # A full disk must raise an error here. In a mapped file it would crash the process.
        for start in range(0, shape[0], HALO_CHUNK_SIZE):
            file.write(np.zeros((min(HALO_CHUNK_SIZE, shape[0] - start), shape[1]), dtype).data)
        file.flush()
        return np.memmap(file, dtype, shape=shape)


def run_correction_apply(
    model_path: Path,
    low: Path,
    output: Path,
    *,
    hints: Hints = NO_HINTS,
    backend: str | Backend = "auto",
    overwrite: bool = False,
) -> None:
    """Correct the halos in `low` with the model in `model_path`, chunk by chunk, into `output`."""
    validate_catalog_format(output)
    validate_output_file(output, overwrite=overwrite, inputs=[model_path, low])
    model, backend = read_correction(model_path), get_backend(backend)
    with require_hints_used(hints):
        halos = _open_chunked_halos(low, hints)
    validate_output_file(output, overwrite=overwrite, inputs=halos.schema.files)
    halos = replace(halos, allocate=partial(_allocate_on_disk, output.parent))
    # The writer requires the row count first, so the masses are spooled to disk.
    with tempfile.TemporaryFile(dir=output.parent) as spool:
        kept_count = 0
        for prediction in iter_predictions(model, halos, backend):
            np.save(spool, prediction.kept_mass)
            kept_count += int(prediction.is_kept.sum())

        def iter_corrected_chunks() -> Iterator[Halos]:
            spool.seek(0)
            for chunk in halos.iter_chunks():
                yield build_corrected_halos(model, chunk, np.load(spool))

        schema = build_corrected_halos(model, halos.schema, np.zeros(0, np.float32))
        attrs = {"settings": {"correction": model.name, "input": low.name}}
        catalog = create_halo_catalog(schema, kept_count, iter_corrected_chunks, attrs)
        write_halos(catalog, output, overwrite=overwrite)
    _log.info("Kept %s of %s halos", f"{kept_count:,}", f"{halos.row_count:,}")


def run_correction_report(
    pair: ResolutionPair,
    model_paths: Sequence[Path],
    output: Path,
    *,
    particle_paths: Sequence[Path] = (),
    backend: str | Backend,
    overwrite: bool,
) -> None:
    """Write to `output` the `correction_report` of `pair` for the models in `model_paths`."""
    from addgals_gpu.report.correction import correction_report

    validate_output_file(output, overwrite=overwrite, inputs=model_paths)
    models, backend = list(map(read_correction, model_paths)), get_backend(backend)
    cutoff = models[-1].record["matching"]["min_members"] if models else defaults.MATCH_MIN_MEMBERS
    with require_hints_used(pair.hints):
        hints = pair.hints, replace(pair.hints, particle_mass=pair.high_particle_mass)
        particles = list(map(open_particles, particle_paths, hints))
        inputs = [file for snapshot in particles for file in snapshot.files]
        validate_output_file(output, overwrite=overwrite, inputs=inputs)
        low, high = pair.read_halos(output, overwrite, cutoff)
    page = correction_report(low, high, models, particles=particles, backend=backend)
    with write_file_atomically(output, overwrite=overwrite) as temporary:
        temporary.write_text(page, "utf-8")
