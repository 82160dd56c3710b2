"""A command's output: validate its path, then write one file or a directory of HEALPix pixels."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from addgals_gpu import progress
from addgals_gpu.backend import HostArray, get_backend
from addgals_gpu.catalog import Catalog, ChunkedCatalog
from addgals_gpu.errors import InputError, prefix_errors
from addgals_gpu.io.catalogs.files import validate_catalog_format
from addgals_gpu.io.catalogs.formats import SUFFIXES, write_chunks
from addgals_gpu.io.files import (
    remove_stale_temporaries,
    validate_output_file,
    validate_output_location,
    write_file_atomically,
)
from addgals_gpu.tiling.checkpoints import (
    OUTPUT_RECORD,
    DiskStore,
    compute_digest,
    is_work_directory,
)
from addgals_gpu.tiling.resources import RunOptions, format_bytes
from addgals_gpu.tiling.scheduler import ExecutionPlan, configure_worker_pool, open_scheduler

_log = logging.getLogger(__name__)


class OutputTarget:
    """A catalogue's file or, with `allow_directory` and no suffix, its directory of pixels."""

    def __init__(self, path: Path, *, overwrite: bool, allow_directory: bool = False) -> None:
        validate_catalog_format(path)
        self.path, self.overwrite = path, overwrite
        self.is_directory = allow_directory and path.suffix.lower() not in SUFFIXES
        self.pixel_options: dict[str, Any] | None = None
        """Keywords of `write_pixel_directory`. None takes those of the input directory."""
        self._inputs: list[Path] = []

    @classmethod
    def from_schema(cls, path: Path, schema: Catalog, *, overwrite: bool) -> Self:
        """Return the validated target for a catalogue that is derived from `schema`."""
        target = cls(path, overwrite=overwrite, allow_directory="footprint" in schema.attrs)
        validate_catalog_format(path, schema)
        if target.is_directory:
            from addgals_gpu.io.catalogs import healpix_directory  # a box requires no HEALPix

            healpix_directory.read_catalog_footprint(schema)
        target.validate(*schema.files)
        return target

    @property
    def stem(self) -> Path:
        """The path without a file's suffix, after which other outputs are named."""
        return self.path.resolve() if self.is_directory else self.path.with_suffix("")

    def validate(self, *inputs: Path | None) -> None:
        """Reject a path that cannot be written, or would replace these or earlier `inputs`."""
        self._inputs += filter(None, inputs)
        if self.is_directory:
            from addgals_gpu.io.catalogs.healpix_directory import validate_pixel_directory

            validate_pixel_directory(self.path, overwrite=self.overwrite, inputs=self._inputs)
        else:
            validate_output_file(self.path, overwrite=self.overwrite, inputs=self._inputs)

    def write(
        self, catalog: ChunkedCatalog, on_complete: Callable[[Path], None] = lambda path: None
    ) -> None:
        """Write `catalog` atomically. `on_complete` gets the temporary path, once complete."""
        with progress.track_step("Writing", catalog.row_count) as advance:
            catalog = catalog.report_progress(advance)
            if not self.is_directory:
                with write_file_atomically(self.path, overwrite=self.overwrite) as temporary:
                    write_chunks(catalog, temporary, self.path.suffix)
                    on_complete(temporary)
            else:
                from addgals_gpu.io.catalogs import healpix_directory

                options: dict[str, Any] = {"overwrite": self.overwrite, "inputs": self._inputs}
                if self.pixel_options is None:
                    healpix_directory.rewrite_pixel_directory(catalog, self.path, **options)
                else:
                    with healpix_directory.write_pixel_directory(
                        self.path, **self.pixel_options, **options, on_complete=on_complete
                    ) as writer:
                        writer.add_catalog(catalog)
        _log.info("Wrote %s", self.path)


def _get_file_identity(path: Path) -> HostArray:
    """Return the inode, size and modification time of `path`, which renaming preserves."""
    status = path.stat()
    return np.array([status.st_ino, status.st_size, status.st_mtime_ns], np.uint64)


class ResumableOutputTarget(OutputTarget):
    """The output of an `ExecutionPlan`, with the work directory that belongs to it."""

    def __init__(self, path: Path, options: RunOptions, *, allow_directory: bool = False) -> None:
        super().__init__(path, overwrite=options.overwrite, allow_directory=allow_directory)
        self.backend, resolved = get_backend(options.backend), path.resolve()
        # Outputs of one name in different directories may share a scratch directory.
        tag = "" if options.scratch is None else "-" + compute_digest(str(resolved))[:8]
        scratch, name = Path(options.scratch or resolved.parent), f"{resolved.name}{tag}.work"
        self._options, self._scratch = replace(options, backend=self.backend), scratch
        self._work_directory = scratch.absolute() / name
        # A run that was stopped during its cleanup has already written its output.
        store = DiskStore(self._work_directory)
        self._is_written = (
            path.exists()
            and store.is_intact(OUTPUT_RECORD)
            and np.array_equal(store.get(OUTPUT_RECORD, "mark"), _get_file_identity(path))
            and not options.restart
        )
        self.overwrite |= self._is_written

    @property
    def has_earlier_work(self) -> bool:
        """Whether another run has left the work directory, or is using it."""
        return is_work_directory(self._work_directory)

    @property
    def options(self) -> RunOptions:
        """The run's options, with its backend and its work directory."""
        name = self._work_directory.name
        return replace(self._options, scratch=self._scratch, work_directory_name=name)

    def validate(self, *inputs: Path | None) -> None:
        """Also reject a work directory that overlaps the `inputs` or the output."""
        super().validate(*inputs)
        with prefix_errors(f"the work directory {self._work_directory}", OSError):
            validate_output_location(self._work_directory, self._inputs)
        if self._scratch.resolve().is_relative_to(self.path.resolve()):
            raise InputError(
                f"the work directory {self._work_directory} is inside the output {self.path}; "
                "choose another --scratch"
            )

    def execute(self, plan: ExecutionPlan, row_name: str) -> dict[str, str]:
        """Run or resume `plan`, and write its catalogue, whose rows are called `row_name`.

        A dry run only returns the estimates, by heading.
        """
        if self._options.dry_run:
            return self._format_estimates(plan, row_name)
        remove_stale_temporaries(self.path)  # before the free disk space is measured
        with open_scheduler(plan, self.options, self.path) as scheduler:
            if self._is_written and scheduler.pool.on_disk:
                _log.info("Wrote %s", self.path)
            else:
                store = scheduler.store
                self.write(
                    plan.execute(scheduler),
                    lambda path: store.put(OUTPUT_RECORD, {"mark": _get_file_identity(path)}),
                )
        return {}

    def _format_estimates(self, plan: ExecutionPlan, row_name: str) -> dict[str, str]:
        estimates = plan.estimates
        pool = configure_worker_pool(estimates, self.options)
        task_memory = max(estimate.task_memory for estimate in estimates)
        if pool.kind in ("ranks", "executor"):
            memory = f"{format_bytes(pool.budget.estimate_peak(task_memory, 1, 0))} for each worker"
        else:
            peak = pool.budget.estimate_peak(task_memory, pool.concurrency, pool.process_count)
            memory = f"{format_bytes(peak)} of {format_bytes(pool.budget.limit)}"
        scratch_size = format_bytes(pool.scratch_bytes)
        output_size = format_bytes(sum(e.row_count * e.row_bytes for e in estimates))
        tiles = [f"{e.task_count:,} of {e.grid.tile_size:.4g} Mpc/h" for e in estimates]
        lines = {
            "particles": " + ".join(f"{e.particle_count:,}" for e in estimates),
            "tiles": " + ".join(tiles),
        }
        lines.setdefault(row_name, f"about {sum(e.row_count for e in estimates):,.0f}")
        scratch = f"about {scratch_size} in {self._work_directory}" if pool.on_disk else "none"
        return lines | {
            "at a time": f"{pool.concurrency:,} tile(s), on the {self.backend.name.upper()}",
            "memory": f"about {memory}",
            "scratch": scratch,
            "output": f"about {output_size} in {self.path}",
        }
