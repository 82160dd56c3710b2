"""Small inputs for every command, and an in-process runner that records what a command did."""

import io
import os
import signal
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pytest
import typer
from astropy.table import Table

import addgals_gpu as ag
from addgals_gpu import cli
from addgals_gpu.cli.commands import app
from addgals_gpu.demo import run as demo_run
from addgals_gpu.demo.files import write_halo_list, write_snapshot
from addgals_gpu.pipeline import training
from addgals_gpu.report import correction
from addgals_gpu.sky.regions import Region
from addgals_gpu.tiling import scheduler
from addgals_gpu.tiling.checkpoints import compute_digest
from tests.support.galaxies import thin_particles
from tests.support.halo_pairs import create_known_pair
from tests.support.paths import FORMATS
from tests.support.subhalos import draw_power_law_halos

TRAINED_MODEL = FORMATS / "model-1.h5"


def list_parameters(group=None, prefix=""):
    """Return ``{(command, option): parameter}`` for all options of the typer application."""
    parameters = {}
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            parameters |= list_parameters(command, f"{name} ")
        for parameter in command.params:
            if parameter.opts[0].startswith("--"):
                parameters[prefix + name, parameter.opts[0]] = parameter
    return parameters


def run_command(arguments):
    """Run ``addgals`` in this process. Return its error message or None, its stdout and stderr."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(stdout), redirect_stderr(stderr):
        patch.setattr(signal, "signal", lambda *_: None)
        patch.setattr(sys, "argv", ["addgals", *arguments.split()])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
    return exit_info.value.code or None, stdout.getvalue(), stderr.getvalue()


def write_inputs(simulation, directory):
    """Write the files that the cases name as ``../NAME``."""
    particles, halos = thin_particles(simulation[0], 8), simulation[1]
    write_snapshot(particles, directory / "snapshot.hdf5")
    write_snapshot(thin_particles(simulation[0], 9), directory / "sparse.hdf5")
    write_halo_list(halos, directory / "halos.list")
    write_halo_list(halos[np.arange(len(halos)) % 2 == 0], directory / "fewer.list")
    for name, halo_list in ("cone", "halos.list"), ("other_cone", "fewer.list"):
        ag.build_lightcone(
            directory / "snapshot.hdf5",
            directory / f"{name}.h5",
            halos=directory / halo_list,
            z_max=0.012,
            footprint="ra=0:90,dec=0:90",
            buffer=8,
        )
    lightcone = ag.open_lightcone(directory / "cone.h5")
    position = lightcone.read(0, lightcone.count).position
    inner = Region.from_redshifts(
        ag.parse_footprint("ra=5:85,dec=5:90"), 0, 0.011, lightcone.cosmology
    )
    position = position[inner.contains(position)]
    Table(position, names=list("xyz")).write(directory / "cone_table.fits")
    subhalos = replace(
        draw_power_law_halos(3000, 45.0, particles.redshift), cosmology=particles.cosmology
    )
    ag.write_halos(subhalos, directory / "subhalos.h5")
    ag.write_catalog(ag.populate(particles, halos, backend="cpu"), directory / "galaxies.h5")
    low, high = create_known_pair(3, 1500)
    ag.write_halos(low, directory / "low.h5")
    ag.write_halos(high, directory / "high.h5")
    ag.write_correction(ag.train_correction(low, high, backend="cpu"), directory / "correction.h5")
    magnitudes = np.arange(-25, -14, 0.5)
    phi = 0.004 * np.exp(-(10 ** (-0.4 * (magnitudes + 21))))
    np.savetxt(directory / "lf.txt", np.column_stack([magnitudes, phi]))
    (directory / "model.h5").write_bytes(TRAINED_MODEL.read_bytes())
    (directory / "scratch").mkdir()


class Outcome(NamedTuple):
    """What a command did. `files` omits attributes, which repeat even the ignored options."""

    error: str | None
    stdout: str
    has_log: bool
    files: dict
    calls: list


def _hash_file(path):
    if not h5py.is_hdf5(path):
        return compute_digest(path.read_bytes())
    with h5py.File(path) as file:
        names = []
        file.visit(names.append)
        return compute_digest({n: file[n][()] for n in names if isinstance(file[n], h5py.Dataset)})


def _record_calls(patch, calls):
    """Record the resources of tiled work, and replace the three stages that take many seconds."""
    configure_worker_pool = scheduler.configure_worker_pool

    def record_resources(estimates, options):
        calls.append((options.workers, options.memory, options.restart))
        calls.append(Path(options.scratch).resolve() != Path.cwd())
        return configure_worker_pool(estimates, options)

    def record_training(snapshots, *, backend, **options):
        calls.append(([halos is None for *_, halos in snapshots], options))
        return ag.get_model(TRAINED_MODEL)

    def record_report(low, high, corrections, *, particles, backend):
        return f"{len(low)} and {len(high)} halos, {len(corrections)} models, {len(particles)} runs"

    patch.setattr(correction, "correction_report", record_report)
    patch.setattr(scheduler, "configure_worker_pool", record_resources)
    patch.setattr(training, "train", record_training)
    patch.setattr(demo_run, "_STAGES", {"": lambda path, seed, *_: calls.append((path.name, seed))})


def record_outcome(input_directory, arguments, files=None):
    """Run a command without a GPU in a new subdirectory that contains the text `files`."""
    files, calls = files or {}, []
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tempfile.mkdtemp(dir=input_directory))
        patch.setitem(sys.modules, "cupy", None)
        patch.setattr(os, "fsync", lambda _: None)
        _record_calls(patch, calls)
        for name, text in files.items():
            os.makedirs(Path(name).parent, exist_ok=True)
            Path(name).write_text(text, "utf-8")
        error, stdout, stderr = run_command(arguments)
        hashes = {
            str(path): _hash_file(path)
            for path in Path().rglob("*")
            if path.is_file() and path.read_bytes() != files.get(str(path), "").encode()
        }
    has_log = any(not line.startswith("warning") for line in stderr.splitlines())
    return Outcome(error, stdout, has_log, hashes, calls)
