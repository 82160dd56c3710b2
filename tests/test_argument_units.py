"""Arguments with a unit or a mask are converted or rejected, in every public function and class."""

import inspect
import re
import subprocess
import sys
from dataclasses import is_dataclass

import numpy as np
import pytest
from astropy import units
from astropy.cosmology.units import littleh
from astropy.table import Column, MaskedColumn
from astropy.utils.masked import Masked
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import addgals_gpu as ag
from addgals_gpu.arrays import convert_units
from addgals_gpu.demo.files import write_halo_list, write_snapshot
from addgals_gpu.io.catalogs.healpix_directory import read_catalog_footprint, write_pixel_directory
from tests.support.halo_pairs import create_known_pair
from tests.support.mocks import COSMOLOGY, draw_lightcone_galaxies

PUBLIC = {
    name: value
    for module in (ag, ag.stats)
    for name in module.__all__
    if callable(value := getattr(module, name))
}
# The types of results, and `run`, whose numbers are in its configuration.
EXCLUDED = set(
    """run InputError Model Correction Bispectrum Correlation Estimate Population PowerSpectrum
    Split AngularCorrelation ShearCorrelation TangentialShear PhotoZEstimator""".split()
)
# Parameters of the type Any or float that take a table, a name or a size in bytes.
NON_NUMERIC = set(
    """path given value galaxies particles cosmology columns attrs footprint input_footprint bands
    surveys depth_maps training_set observed observed_wp observed_galaxies memory
    population config""".split()
)
# A unit other than the product's, and its size in the product's unit.
LENGTH, MASS = (units.kpc / littleh, 1e-3), (units.Unit(1e10 * units.Msun) / littleh, 1e10)
WAVENUMBER, MAGNITUDE = (littleh / units.kpc, 1e3), (units.mmag, 1e-3)
UNITS = {
    name: unit
    for names, unit in {
        """position points queries other randoms other_randoms box_size radius edges r_edges
        rp_edges pi_max linking_length tile_size wanted available""": LENGTH,
        "mass particle_mass delta_mass min_halo_mass mass_edges halo_mass": MASS,
        "k_edges k1 k2 width": WAVENUMBER,
        "mag_limit mag_edges mag_r magnitude": MAGNITUDE,
        "velocity": (units.m / units.s, 1e-3),
        "theta": (units.deg, np.pi / 180),
        "density": (littleh**3 / units.Gpc**3 / units.mag, 1e-9),
    }.items()
    for name in names.split()
}
# Their results take too long to compare, so they are tested only with an inconvertible unit.
SLOW = {"train", "train_correction", "sham", "populate_lightcone", "build_lightcone"}


def list_numeric_parameters(function):
    return [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if re.search(r"\b(float|int|Any)\b", str(parameter.annotation))
        and name not in NON_NUMERIC
        and parameter.kind != parameter.VAR_KEYWORD
    ]


NUMERIC_PARAMETERS = [
    (name, parameter)
    for name, function in PUBLIC.items()
    if name not in EXCLUDED
    for parameter in list_numeric_parameters(function)
]


@pytest.fixture(scope="module")
def get_arguments(simulation, tmp_path_factory):
    """Return a function that gives valid arguments for a public name."""
    particles, halos = simulation
    directory = tmp_path_factory.mktemp("inputs")
    write_snapshot(particles, snapshot := directory / "snapshot.hdf5")
    write_halo_list(halos, halo_list := directory / "halos.list")
    lightcone = ag.build_lightcone(snapshot, directory / "cone.h5", z_max=0.005, halos=halo_list)
    galaxies, (low, high) = ag.populate(particles, halos), create_known_pair(0, 1000)[:2]
    np.save(directory / "cone.npy", particles.position[:100])
    sky_galaxies = ag.assign_seds(*draw_lightcone_galaxies(300))
    with write_pixel_directory(
        directory / "sky", read_catalog_footprint(sky_galaxies), nside=1
    ) as writer:
        writer.add_rows(sky_galaxies)
    rng = np.random.default_rng(0)
    points, velocity = rng.uniform(0, 45, (4, 300, 3)), rng.normal(0, 300, (300, 3))
    shared = dict(zip(("position", "other", "randoms", "other_randoms"), points, strict=True))
    shared |= dict.fromkeys(("edges", "r_edges", "rp_edges"), np.array([1.0, 5, 10]))
    shared |= dict.fromkeys(("galaxies", "catalog", "source"), galaxies)
    shared |= {"points": points[0], "queries": points[1], "velocity": velocity, "k": 3}
    shared |= {"wanted": points[0, :9, 0], "available": points[1, :, 0], "linking_length": 3.0}
    shared |= {"box_size": 45.0, "redshift": 0.0, "cosmology": COSMOLOGY, "Om0": 0.3, "h": 0.7}
    shared |= {"id": np.arange(300), "mass": np.geomspace(1e12, 1e14, 300), "backend": "cpu"}
    shared |= {"particles": particles, "halos": halos, "hosts": halos, "low": low, "high": high}
    shared |= {"mag_edges": np.array([-22.0, -21, -20]), "mass_edges": np.array([1e13, 1e14, 1e15])}
    shared |= {"mag_r": [-22.0, -20.0], "halo_mass": [1e13, 1e15], "pi_max": 10.0, "mesh": 16}
    shared |= {"k_edges": np.array([0.2, 0.5, 1]), "k1": 0.3, "k2": 0.4, "width": 0.25}
    shared |= {"theta": np.array([1.0, 2]), "tile_size": 46.0, "particle_mass": 1e11}
    shared |= {"magnitude": np.array([-22.0, -20, -18]), "density": np.array([1e-4, 1e-2, 2e-2])}
    shared |= {"sed_coeffs": np.ones((1, 5)), "bands": "sdss2010-r", "surveys": "des-dr2"}
    sky_columns = {name: sky_galaxies[name] for name in ("ra", "dec")}
    shears = dict(
        zip(("gamma1", "gamma2"), rng.normal(0, 0.1, (2, len(sky_galaxies))), strict=True)
    )
    sources = ag.Catalog(sky_columns | shears)
    shared |= dict.fromkeys(("sample", "lenses", "sources"), sources)
    shared |= dict.fromkeys(("flux", "flux_err"), points[0])
    specific = {
        "angular_correlation": {"other": None, "other_randoms": None, "randoms": sources},
        "shear_correlation": {"other": None},
        "tangential_shear": {"randoms": None},
        "train_photo_z": {"redshift": points[1, :, 0] / 45},
        "Halos": {"radius": np.full(300, 0.5)},
        "apparent_magnitudes": {"redshift": 0.1},
        "make_randoms": {
            "catalog": draw_lightcone_galaxies(100)[0],
            "footprint": ag.parse_footprint("full"),
            "count": 10,
        },
        "build_lightcone": {"snapshots": snapshot, "halos": halo_list, "z_max": 0.005}
        | {"output": directory / "other.h5", "overwrite": True},
        "open_lightcone": {"path": directory / "cone.npy", "cosmology": COSMOLOGY},
        "populate_lightcone": {"particles": lightcone, "halos": None},
        "read_sky_folder": {"path": directory / "sky"},
        "train": {"snapshots": [(particles, galaxies, halos)]},
        "make_report": {"halos": None, "particles": None},
        "observe": {"redshift": 0.1},
        "populate": {"mag_limit": -20.0},
        "sham": {"proxy": "mass"},
        "fit_colours": {"observed": {}},
        "export_catalog": {"galaxies": sky_galaxies, "output": directory / "export"},
        "read_pyaddgals_model": {"centrals": directory / "halos.list"},
    }

    def get_arguments(name):
        parameters = inspect.signature(PUBLIC[name]).parameters
        defaults = {k: p.default for k, p in parameters.items() if isinstance(p.default, float)}
        extra = {"box_size": 45.0} if "options" in parameters else {}
        values = {key: value for key, value in shared.items() if key in parameters}
        return defaults | values | extra | specific.get(name, {})

    return get_arguments


def flatten_numbers(result):
    """Return all numbers in a result as one array."""
    if isinstance(result, dict):
        result = list(result.values())
    elif is_dataclass(result) or isinstance(result, ag.TabulatedLuminosityFunction):
        result = list(vars(result).values())
    if isinstance(result, list | tuple):
        return np.concatenate([np.zeros(0), *map(flatten_numbers, result)])
    assert not isinstance(result, units.Quantity | Column)
    array = np.ravel(result)
    return array.astype(float) if array.dtype.kind in "fiub" else np.zeros(0)


@pytest.mark.parametrize(
    ("name", "parameter"), [p for p in NUMERIC_PARAMETERS if p[1] in UNITS and p[0] not in SLOW]
)
def test_another_unit_gives_the_same_result(get_arguments, name, parameter):
    arguments, (unit, size) = get_arguments(name), UNITS[parameter]
    if parameter == "edges" and arguments.keys() & {"sample", "sources"}:
        unit, size = units.arcmin, 1 / 60
    expected = flatten_numbers(PUBLIC[name](**arguments))
    quantity = np.divide(arguments[parameter], size) * unit
    actual = flatten_numbers(PUBLIC[name](**arguments | {parameter: quantity}))
    assert len(expected) > 0
    assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "parameter"), [p for p in NUMERIC_PARAMETERS if "weights" not in p[1]]
)
def test_rejects_inconvertible_unit(get_arguments, name, parameter):
    arguments = get_arguments(name)
    arguments.pop({"mu_bins": "pi_max", "alpha": "proxy"}.get(parameter), None)
    value = arguments.get(parameter)
    quantity = (1 if value is None else value) * units.A
    containers = {
        "properties": {"vmax": np.ones(300) * units.A},
        "limits": {"r": quantity},
        "luminosity_parameters": {"q": quantity},
        "is_host": np.ones(300) * units.A,
        "input_redshifts": [0, 1] * units.A,
        "flux": np.ones((300, 3)) * units.A,
        "flux_err": np.ones((300, 3)) * units.A,
        "pixels": [quantity],
    }
    if parameter in ("flux", "flux_err"):  # both must have a unit
        arguments |= dict.fromkeys(("flux", "flux_err"), np.ones((300, 3)) * units.uJy)
    with pytest.raises(ag.InputError, match=r"has the unit A\b"):
        PUBLIC[name](**arguments | {parameter: containers.get(parameter, quantity)})


def test_rejects_masked_entry_in_every_array(get_arguments):
    tested = set()
    for name, parameter in NUMERIC_PARAMETERS:
        arguments = get_arguments(name)
        values = np.ones(300) if "weights" in parameter else arguments.get(parameter)
        if not isinstance(values, np.ndarray) or parameter in ("flux", "flux_err"):
            continue  # a masked flux is a missing band
        mask = np.arange(values.size).reshape(values.shape) == 1
        for masked_type in np.ma.array, MaskedColumn, Masked:
            with pytest.raises(ag.InputError, match="masked entries"):
                PUBLIC[name](**arguments | {parameter: masked_type(values, mask=mask)})
        tested.add(name)
    assert {"Particles", "Halos", "two_point", "apparent_magnitudes", "occupation"} <= tested


@given(
    st.sampled_from([units.pc, units.kpc, units.Mpc, units.km, units.lyr]),
    st.integers(-2, 1),
    st.floats(0.4, 1.0),
)
def test_lengths_agree_with_astropy(unit, h_power, h):
    quantity = np.array([1.0, 250.0]) * unit * littleh**h_power
    expected = (quantity * (h / littleh) ** h_power).to_value(units.Mpc) * h
    for values in quantity, Column(quantity), list(quantity), Masked(quantity):
        assert_allclose(convert_units(values, "x", "Mpc/h", h), expected, rtol=1e-12)


def test_h_in_a_unit_is_not_the_hour_except_in_a_speed():
    assert_allclose(convert_units(Column([2.0], unit="kpc/h"), "x", "Mpc/h"), [2e-3])
    assert_allclose(convert_units(Column([7200.0], unit="km/h"), "v", "km/s"), [2])


def test_units_without_h_require_a_cosmology():
    columns = {"id": [0], "position": [[1, 2, 3]] * units.Mpc, "velocity": np.zeros((1, 3))}
    columns |= {"mass": [1e13] * units.Msun, "properties": {"vpeak": [2e5] * units.m / units.s}}
    halos = ag.Halos(**columns, cosmology=COSMOLOGY, box_size=100 * units.Mpc)
    assert_allclose(halos.position, [[0.7, 1.4, 2.1]])
    assert_allclose([*halos.mass, halos.box_size, *halos.properties["vpeak"]], [7e12, 70, 200])
    with pytest.raises(ag.InputError, match=r"position has the unit Mpc.*no cosmology"):
        ag.Halos(**columns)


def test_catalog_converts_standard_columns_and_labels_the_others():
    columns = {
        "position": Column([[1000.0, 0, 0]], unit="kpc"),
        "ra": [1] * units.hourangle,
        "size": MaskedColumn([3.0], mask=[True], unit="arcsec"),
    }
    catalog = ag.Catalog(columns, {"cosmology": {"Om0": 0.3, "h": 0.7}, "box_size": 1 * units.Gpc})
    assert_allclose(catalog["position"], [[0.7, 0, 0]])
    assert_allclose([*catalog["ra"], catalog.attrs["box_size"]], [15, 700])
    assert np.isnan(catalog["size"]).all()
    assert catalog.label("size").unit == "arcsec"
    for name in "mag_r", "flag":
        with pytest.raises(ag.InputError, match=f"{name} has masked entries"):
            ag.Catalog({name: np.ma.array([1, 2], mask=[0, 1])})


def test_catalog_survives_a_round_trip_through_astropy(simulation):
    expected = ag.populate(*simulation)
    actual = ag.Catalog(dict(expected.to_table().columns))
    for name in expected:
        assert type(actual[name]) is np.ndarray
        assert_array_equal(actual[name], expected[name], strict=True)


def test_footprint_takes_angles():
    actual = ag.parse_footprint({"ra": [1, 2] * units.hourangle, "dec": [-60, 60] * units.arcmin})
    assert_allclose([actual.ra, actual.dec], [[15, 30], [-1, 1]])


def test_plain_arguments_do_not_import_astropy():
    program = (
        "import sys, addgals_gpu as ag;"
        "ag.Halos(id=[0], position=[[1., 2, 3]], velocity=[[0., 0, 0]], mass=[1e13], box_size=9);"
        "sys.exit('astropy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
