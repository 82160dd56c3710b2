"""A halo list gets the same checks wherever its units, box and redshift are stated."""

from dataclasses import replace

import numpy as np
import pytest
from astropy.table import Table
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import addgals_gpu as ag
from addgals_gpu.density.box_coverage import validate_array_coverage
from addgals_gpu.halos.masses import select_hosts
from addgals_gpu.io.simulations.lightcones import read_lightcone_hosts
from tests.support import cones
from tests.support.files import BOX, OMEGA_M
from tests.support.halo_files import POSITION, VELOCITY
from tests.support.info_command import run_command
from tests.support.simulations import HALO_MASS, HALO_RADIUS, H

TABLE = {"pos": POSITION, "vel": VELOCITY, "mvir": HALO_MASS}
HEADER_HINTS = {"box_size": BOX, "cosmology": f"Om0={OMEGA_M},h={H}"}


def compute_virial_radius(redshift):
    """Return the comoving radii of `HALO_MASS`, by Bryan & Norman (1998)."""
    matter = 1 / (1 + (1 - OMEGA_M) / OMEGA_M / (1 + redshift) ** 3)
    overdensity = (18 * np.pi**2 + 82 * (matter - 1) - 39 * (matter - 1) ** 2) / matter
    return np.cbrt(HALO_MASS / (4 / 3 * np.pi * overdensity * OMEGA_M * 2.775366e11))


@given(
    redshift=st.sampled_from([0, 0.02, 0.07, 0.268, 0.5, 1, 3]),
    is_proper=st.booleans(),
    column=st.sampled_from([("rvir", 1e3), ("rvir[Mpc/h]", 1), ("rvir[kpc]", 1e3 / H)]),
    is_redshift_known=st.booleans(),
)
def test_hosts_get_comoving_radii(redshift, is_proper, column, is_redshift_known):
    expected = compute_virial_radius(redshift)
    table = TABLE | {column[0]: column[1] * expected / (1 + redshift * is_proper)}
    halos = ag.read_halos(table, **HEADER_HINTS, redshift=redshift if is_redshift_known else None)
    hosts = select_hosts(replace(halos, redshift=redshift), "vir")
    assert len(hosts) > 50
    assert_allclose(hosts.radius, expected[hosts.id], rtol=1e-3)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"rvir[Mpc/h]": 1000 * HALO_RADIUS}, "radii are 1e.03 times"),
        ({"rvir[Mpc/h]": HALO_RADIUS / H}, "radii are 1.47 times"),
        ({"vel[km/s]": 1000 * VELOCITY}, "cannot be in km/s"),
        ({"mvir[Msun/h]": HALO_MASS / 1e10}, "cannot be in Msun/h"),
    ],
)
def test_a_stated_unit_does_not_bypass_the_checks(columns, message):
    (name,) = columns
    table = {key: values for key, values in TABLE.items() if not name.startswith(key)} | columns
    with pytest.raises(ag.InputError, match=message):
        ag.read_halos(table, **HEADER_HINTS, redshift=3)


def test_lightcone_radii_are_checked_at_each_halos_redshift(tmp_path):
    redshift = np.linspace(0.5, 1.5, len(HALO_MASS))
    distance = cones.COSMOLOGY.to_astropy().comoving_distance(redshift).value * H
    radius = compute_virial_radius(redshift)

    def read_radii(values):
        columns = {"pos": cones.draw_directions(len(radius)) * distance[:, None], "rvir": values}
        Table(TABLE | columns, units={"rvir": "Mpc"}).write(tmp_path / "a.fits", overwrite=True)
        return read_lightcone_hosts(tmp_path / "a.fits", cones.COSMOLOGY).radius

    assert_allclose(read_radii(radius / H), radius)
    assert read_radii(radius / H / (1 + redshift)) is None  # so that they are derived
    with pytest.raises(ag.InputError, match=r"a\.fits: the radii are 3 times"):
        read_radii(3 * radius / H)


def test_a_list_that_states_its_box_must_fill_it(tmp_path, caplog):
    position = np.random.default_rng(0).uniform(0, 100, (4000, 3))
    meta = {"box_size": 100, "redshift": 0, "Om0": OMEGA_M, "h": H}
    table = Table({"pos": position, "vel": position, "mvir": np.full(4000, 1e12)}, meta=meta)
    halos = ag.read_halos(table)
    is_present = (position[:, :2] < 75).any(axis=1)
    message = "nothing in 75 < x < 100 and 75 < y < 100"
    table[is_present].write(path := tmp_path / "halos.fits")
    assert len(ag.read_halos(path)) == is_present.sum()
    assert message in caplog.text
    with pytest.raises(ag.InputError, match=message):
        run_command(f"stats mass-function {path}")
    for excerpt in ag.read_halos(path), halos[is_present]:
        with pytest.raises(ag.InputError, match=message):
            ag.sham(excerpt, proxy="mass")


@pytest.mark.parametrize("count", [100, 400, 1000, 3000, 9000])
def test_the_most_massive_real_halos_fill_their_box(real_data, count):
    halos = ag.read_halos(real_data / "nbody/high/hlist_1.00000.list.gz")
    position = halos.position[np.argsort(-halos.mass)[:count]]
    for shift in np.random.default_rng(0).uniform(0, halos.box_size, (30, 3)):
        validate_array_coverage(position + shift, halos.box_size, "halos")
    with pytest.raises(ag.InputError, match="nothing in"):
        validate_array_coverage(position * [1, 1, 0.49], halos.box_size, "halos")
