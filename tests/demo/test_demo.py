import logging
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial import KDTree

import addgals_gpu as ag
from addgals_gpu.cli.commands import app
from addgals_gpu.demo import particle_mesh
from addgals_gpu.demo.gravity import kick_and_drift
from addgals_gpu.demo.pairs import simulate_pair_halos
from addgals_gpu.demo.run import OUTPUT_FILES, run_demo
from addgals_gpu.halos.masses import use_colossus_cosmology
from addgals_gpu.halos.membership import compute_separations

pytest.importorskip("colossus")


def test_a_large_box_grows_as_linear_theory():
    size, box_size = 32, 2000.0
    particles = particle_mesh.simulate_particles(
        particles_per_axis=size, box_size=box_size, step_count=8
    )
    lattice = (np.indices((size,) * 3).reshape(3, -1).T + 0.25) * box_size / size
    displacement = compute_separations(particles.position, lattice, box_size)
    wave = 2 * np.pi / box_size * np.array([1, 1, 0])
    phases = np.exp(-1j * lattice @ wave)
    contrast, rate = (
        np.mean(values @ wave * phases) for values in (displacement, particles.velocity)
    )
    with use_colossus_cosmology(particles.cosmology) as cosmology:
        power = cosmology.matterPowerSpectrum(np.linalg.norm(wave))
    assert abs(contrast) ** 2 * box_size**3 == pytest.approx(power, rel=0.06)
    assert abs(rate / contrast) == pytest.approx(100 * 0.286**0.55, rel=0.03)


def test_force_equals_direct_transform():
    size, rng = 12, np.random.default_rng(0)
    start = rng.uniform(0, size, (300, 3)).astype(np.float32)
    nodes = np.indices((size,) * 3).reshape(3, -1).T
    weights = np.maximum(1 - np.abs(compute_separations(start[:, None], nodes, size)), 0).prod(
        axis=2
    )
    contrast = np.fft.fftn(weights.mean(axis=0).reshape((size,) * 3) * size**3)
    waves = np.array(np.meshgrid(*[2 * np.pi * np.fft.fftfreq(size)] * 3, indexing="ij"))
    potential = contrast / np.maximum((waves**2).sum(axis=0), 1e-9)
    force = np.array(
        [weights @ np.fft.ifftn(1j * np.sin(k) * potential).real.ravel() for k in waves]
    )
    position, momentum = start.copy(), np.ones_like(start)
    kick_and_drift(position, momentum, size, 2.0, 5.0)
    assert_allclose(momentum, 1 + 2 * force.T, atol=1e-5)
    assert_allclose(compute_separations(position, start + 5 * momentum, size), 0, atol=1e-5)
    assert 0 <= position.min() <= position.max() < size


def test_a_pair_shares_its_halos_and_another_seed_does_not():
    low, high, other = (
        simulate_pair_halos(size, 48, seed, step_count=6)
        for size, seed in [(24, 0), (48, 0), (24, 1)]
    )
    assert low.particle_mass == pytest.approx(8 * high.particle_mass)
    large = high[:10]
    distance, rows = KDTree(low.position, boxsize=low.box_size).query(large.position)
    assert np.median(distance) < 0.3
    assert np.median(low.mass[rows] / large.mass) == pytest.approx(1, abs=0.2)
    assert np.median(KDTree(other.position, boxsize=low.box_size).query(large.position)[0]) > 1


def test_demo_writes_all_outputs(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    # Rendering the reports' figures is a third of the time, and has tests of its own.
    monkeypatch.setattr("addgals_gpu.report.page.embed_figure", lambda figure: ("", 0))
    monkeypatch.setitem(sys.modules, "ducc0", None)  # an optional dependency
    with caplog.at_level(logging.INFO, "addgals_gpu"):
        app(["demo", "-o", "new/demo", "--seed", "1"], standalone_mode=False)
    directory = Path("new/demo")
    assert sorted(path.name for path in directory.iterdir()) == sorted(OUTPUT_FILES)
    assert max(record.levelno for record in caplog.records) == logging.INFO
    assert "new/demo/report.html" in "".join(caplog.messages[-4:])

    groups, fine, halos = (
        ag.read_halos(directory / name) for name in ("groups.h5", "fine_groups.h5", "halos.list")
    )
    resolved = np.sum(fine.mass > 100 * fine.particle_mass)
    assert len(halos) == pytest.approx(resolved, rel=0.1)
    assert len(groups) > 1.5 * resolved

    galaxies = ag.read_catalog(directory / "galaxies.h5")
    assert galaxies.attrs["seed"] == 1
    assert len(galaxies) > 1000
    assert galaxies["central"].sum() > 20
    assert 200 < np.std(galaxies["velocity"]) < 600
    assert (directory / "galaxies.png").read_bytes().startswith(b"\x89PNG")
    assert "within errors" in (directory / "report.html").read_text("utf-8")

    survey = ag.read_catalog(directory / "survey.h5")
    assert 18.9 < survey["mag_des_dr2_r"].max() <= 19
    assert np.corrcoef(survey["e1"] - survey["e1_true"], survey["gamma1"])[0, 1] > 0.9
    assert np.corrcoef(survey["redshift_phot"], survey["redshift"])[0, 1] > 0.5
    page = (directory / "survey.html").read_text("utf-8")
    assert f"{len(survey):,} galaxies" in page
    assert "Not shown" not in page[page.index('id="Angular-clustering"') :]


@pytest.mark.parametrize("name", ["snapshot.hdf5", "survey.yaml", "survey.html"])
def test_demo_rejects_existing_output_before_any_work(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ag.InputError, match=f"{name}: the output exists"):
        run_demo(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]
