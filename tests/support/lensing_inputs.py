"""A small lightcone across RA = 0 with its galaxies, for the tests of the lens stage."""

import shutil

import numpy as np
import pytest

import addgals_gpu as ag
from addgals_gpu.demo.files import write_halo_list, write_snapshot
from addgals_gpu.lensing import shells
from tests.support.galaxies import thin_particles

FOOTPRINT, Z_MAX = "ra=355:5,dec=20:30", 0.08
OPTIONS = {"resolution": 10, "shell_width": 60}
LENSED_COLUMNS = "ra", "dec", "kappa", "gamma1", "gamma2", "magnification", "rotation"


def write_lensing_inputs(simulation, directory):
    write_snapshot(thin_particles(simulation[0], 8), directory / "snapshot.hdf5")
    write_halo_list(simulation[1], directory / "halos.list")
    lightcone = ag.build_lightcone(
        directory / "snapshot.hdf5",
        directory / "cone.h5",
        halos=directory / "halos.list",
        z_max=Z_MAX,
        footprint=FOOTPRINT,
        buffer=8,
    )
    ag.write_catalog(ag.populate_lightcone(lightcone, backend="cpu"), directory / "galaxies.h5")


@pytest.fixture(scope="session")
def lensing_directory(simulation, tmp_path_factory):
    write_lensing_inputs(simulation, directory := tmp_path_factory.mktemp("lensing"))
    return directory


@pytest.fixture
def lensing_files(lensing_directory, tmp_path, monkeypatch):
    """Change to a directory with snapshot.hdf5, halos.list, cone.h5 and galaxies.h5."""
    shutil.copytree(lensing_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def strong_gravity(monkeypatch):
    """Make this shallow lightcone lens as strongly as one to z = 2 does."""
    monkeypatch.setattr(shells, "CONVERGENCE_PER_MASS", 150 * shells.CONVERGENCE_PER_MASS)


def assert_same_lensing(actual, expected):
    for name in LENSED_COLUMNS:
        np.testing.assert_array_equal(actual[name], expected[name], name)
