"""The section ``lensing`` of a run: its footprint, its depth, its tiles and its resume."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import Executor, Future
from pathlib import Path

import numpy as np
import pytest
import yaml
from astropy.table import Table

import addgals_gpu as ag
from addgals_gpu.lensing import sources
from addgals_gpu.sky.coordinates import angles_to_pixels, compute_unit_vectors
from addgals_gpu.stages import driver
from tests.support.galaxies import assert_same_catalogs
from tests.support.lensing_inputs import FOOTPRINT, OPTIONS, Z_MAX, assert_same_lensing

pytestmark = pytest.mark.usefixtures("lensing_files")

BUILD = {"snapshots": "snapshot.hdf5", "halos": "halos.list", "buffer": 8}
CONFIG = {
    "output": "out.h5",
    "simulations": {"particles": "cone.h5"},
    "sky": {"footprint": FOOTPRINT},
    "lensing": OPTIONS,
    "resources": {"backend": "cpu"},
}
SHALLOW_TILES = {
    "simulations": {"particles": "cone.h5", "z_max": 0.04},
    "galaxies": {"tile_size": 110},
}
KILL_SCRIPT = """
import os, signal
import addgals_gpu as ag
from addgals_gpu.lensing import sweep, tracing

advance, calls = tracing.RayTracer.advance, []

def advance_or_kill(tracer, plane):
    calls.append(plane.distance)
    os.kill(os.getpid(), signal.SIGKILL) if len(calls) == 4 else advance(tracer, plane)

sweep._CHECKPOINT_SECONDS = sweep._CHECKPOINT_COST_RATIO = 0
tracing.RayTracer.advance = advance_or_kill
ag.run("run.yaml")
"""


class PicklingExecutor(Executor):
    """Runs a copy of each task, as another process would, without the time to start one."""

    def submit(self, function, *arguments):
        function, arguments = pickle.loads(pickle.dumps((function, arguments)))
        (future := Future()).set_result(function(*arguments))
        return future


def write_config(**sections):
    Path("run.yaml").write_text(yaml.safe_dump(CONFIG | sections), "utf-8")
    return "run.yaml"


def run(**sections):
    ag.run(write_config(**sections), overwrite=True)
    return ag.read_catalog(sections.get("output", "out.h5"))


def compute_edge_angles(galaxies, suffix=""):
    """Return the angles to the edge of `FOOTPRINT` in arcmin, which are positive inside."""
    direction = compute_unit_vectors(galaxies[f"ra{suffix}"], galaxies[f"dec{suffix}"])
    return 60 * np.degrees(ag.parse_footprint(FOOTPRINT).compute_edge_angle(direction))


@pytest.mark.usefixtures("strong_gravity")
def test_counts_are_complete_at_the_limit_and_at_the_edge(monkeypatch):
    margin, limit = 20, 17.0
    monkeypatch.setattr(sources, "estimate_max_deflection", lambda _: margin / 60)
    galaxies = run(observe={"surveys": "sdss-dr8", "limits": {"r": limit}})
    assert galaxies.attrs["footprint"] == FOOTPRINT
    assert compute_edge_angles(galaxies).min() >= 0
    # Galaxies enter from outside, but from nowhere near the end of the populated margin.
    true_angles = compute_edge_angles(galaxies, "_true")
    assert (true_angles < 0).sum() >= 3
    assert true_angles.min() > -margin / 2
    # The counts at the limit rise by the brightening, times their slope.
    magnitude = galaxies["mag_sdss_dr8_r"]
    brightening = 2.5 * np.log10(galaxies["magnification"])
    slope = np.sum(magnitude > limit - 0.4) / 0.4 / len(galaxies)
    expected = slope * brightening.clip(0).sum()
    assert expected > 15
    assert np.sum(magnitude + brightening > limit) == pytest.approx(expected, abs=3 * expected**0.5)


def test_limits_populate_deeper_with_lensing(caplog):
    caplog.set_level("INFO", "addgals_gpu")
    depths, observe = [], {"surveys": "sdss-dr8", "limits": {"r": 15}}
    simulation = {"particles": "new.h5", "z_max": Z_MAX, "build": BUILD}
    for lensing in False, OPTIONS:
        path = write_config(simulations=simulation, observe=observe, lensing=lensing)
        estimates = ag.run(path, dry_run=True)
        depths.append(float(caplog.text.rpartition("apparent limit of ")[2].split(",")[0]))
    assert depths[1] - depths[0] == pytest.approx(0.02, abs=0.011)
    assert "trust angles above" in estimates["resolution"]
    assert not Path("new.h5").exists()


def test_tiles_and_workers_leave_no_trace(monkeypatch):
    """The command, which has no tiles, must give the galaxies of a tiled run the same shear."""
    monkeypatch.setattr(driver, "_TASK_CHUNK_SIZE", 100)
    ag.run(write_config(**SHALLOW_TILES), executor=PicklingExecutor(), workers=2)
    galaxies = ag.read_catalog("out.h5")
    assert_same_lensing(ag.lens("out.h5", "cone.h5", backend="cpu", **OPTIONS), galaxies)


def test_killed_run_resumes_to_the_same_catalog():
    sections = SHALLOW_TILES | {
        "lensing": {"resolution": 30, "shell_width": 25, "map_redshifts": 0.02}
    }
    expected, expected_map = run(**sections), Path("out_kappa_z0.02.fits").read_bytes()
    os.remove("out.h5")
    os.remove("out_kappa_z0.02.fits")
    assert subprocess.run([sys.executable, "-c", KILL_SCRIPT]).returncode == -9
    assert len(list(Path("out.h5.work").glob("*-rays-*"))) == 1
    ag.run("run.yaml")
    assert_same_catalogs(ag.read_catalog("out.h5"), expected)
    assert Path("out_kappa_z0.02.fits").read_bytes() == expected_map


def test_joined_views_are_lensed_from_the_observer_and_by_their_configuration():
    simulations = [{"z_max": 0.03, "build": BUILD}, {"z_max": 0.04, "build": BUILD | {"seed": 2}}]
    sky = {"footprint": FOOTPRINT, "z_min": 0.02, "nside": 32}
    galaxies = run(output="sky", simulations=simulations, sky=sky)
    assert galaxies["redshift"].min() >= 0.02
    assert set(galaxies["simulation"]) == {0, 1}
    assert galaxies["kappa"][galaxies["redshift"] < 0.021].std() > 0
    pixels = angles_to_pixels(galaxies["ra"], galaxies["dec"], 32)
    assert (np.diff(pixels) >= 0).all()
    assert_same_lensing(ag.lens("sky", "run.yaml", backend="cpu", **OPTIONS), galaxies)


def test_lightcone_without_a_buffer_gives_a_narrower_footprint(caplog):
    cone = ag.open_lightcone("cone.h5")
    Table(cone.read(0, cone.count).position, names=list("xyz")).write("table.fits")
    simulation = {
        **{"particles": "table.fits", "halos": "cone.h5", "input_footprint": FOOTPRINT},
        **{"input_redshifts": [0, Z_MAX], "particle_mass": cone.particle_mass},
        **{"cosmology": str(cone.cosmology), "z_max": 0.04},
    }
    footprint = ag.parse_footprint(run(simulations=simulation, sky=None).attrs["footprint"])
    assert footprint.dec == pytest.approx((20.0276, 29.9724), abs=1e-3)
    assert run(simulations=simulation).attrs["footprint"] == FOOTPRINT
    assert "lacks the galaxies that would be deflected" in caplog.text


@pytest.mark.parametrize("fof", [True, False])
def test_rejects_a_snapshot(fof):
    simulation = {"particles": "snapshot.hdf5", "halos": "new.h5" if fof else "halos.list"}
    with pytest.raises(ag.InputError, match="lensing requires a lightcone"):
        run(simulations=simulation | {"fof": fof}, sky=None)
    assert not Path("new.h5").exists()
