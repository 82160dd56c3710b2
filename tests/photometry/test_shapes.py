"""Intrinsic shapes against their model, and lensed ones against the mapping of an ellipse."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import addgals_gpu as ag
from addgals_gpu.io.photometry import load_shape_model
from addgals_gpu.photometry.lensed_shapes import (
    INTRINSIC_COLUMNS,
    SHAPE_COLUMNS,
    compute_lensed_shapes,
)
from addgals_gpu.photometry.shapes import MAX_ELLIPTICITY, ShapeClass, compute_features
from tests.support.mocks import COSMOLOGY, draw_lightcone_galaxies
from tests.support.photometry import add_lensing_columns


@pytest.fixture(scope="module")
def galaxies():
    return ag.assign_seds(*draw_lightcone_galaxies(2000, z_max=0.8), backend="cpu")


def create_galaxies(mag_r, g_r, redshift, count=20_000, cosmology=COSMOLOGY):
    columns = {"mag_r": mag_r, "g_r": g_r, "redshift": redshift}
    columns = {name: np.full(count, value, np.float32) for name, value in columns.items()}
    return ag.Catalog(columns | {"id": np.arange(count)}, {"cosmology": vars(cosmology)})


def compute_radius(catalog, cosmology=COSMOLOGY):
    """Return the proper size in kpc/h."""
    scale = cosmology.to_astropy().arcsec_per_kpc_proper(float(catalog["redshift"][0])).value
    return catalog["size"] / scale * cosmology.h


def build_jacobian(kappa, gamma1, gamma2):
    return np.array([[1 - kappa - gamma1, -gamma2], [-gamma2, 1 - kappa + gamma1]])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.floats(0.1, 1),
    st.floats(0, np.pi),
    st.tuples(st.floats(-0.3, 2), st.floats(-1, 1), st.floats(-1, 1)),
    st.tuples(st.floats(-0.2, 0.2), st.floats(-0.2, 0.2)),
)
def test_lensed_shape_is_that_of_the_mapped_ellipse(axis_ratio, angle, lensing, alignment):
    jacobian, stretch = build_jacobian(*lensing), build_jacobian(0, *alignment)
    assume(np.linalg.svd(jacobian)[1].min() > 0.1)
    axes = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    source = np.linalg.solve(stretch / np.sqrt(np.linalg.det(stretch)), axes * [2, 2 * axis_ratio])
    directions, (major, minor), _ = np.linalg.svd(np.linalg.solve(jacobian, source))
    expected = (major - minor) / (major + minor) * complex(*directions[:, 0]) ** 2

    intrinsic = (1 - axis_ratio) / (1 + axis_ratio) * np.exp(2j * angle)
    names = *INTRINSIC_COLUMNS, "kappa", "gamma1", "gamma2", "gamma1_ia", "gamma2_ia"
    values = 2, intrinsic.real, intrinsic.imag, *lensing, *alignment
    columns = dict(zip(names, np.array(values, np.float32)[:, None], strict=True))
    for magnification in {}, {"magnification": np.float32([1 / np.linalg.det(jacobian)])}:
        actual = compute_lensed_shapes(columns | magnification)
        assert complex(actual["e1"][0], actual["e2"][0]) == pytest.approx(expected, abs=1e-5)
        assert actual["size"][0] == pytest.approx(major, rel=1e-3)


def test_image_on_a_critical_curve_is_finite():
    columns = {"size_true": 1, "e1_true": 0, "e2_true": 0, "kappa": 0.5, "gamma1": 0.5}
    columns |= {"gamma2": 0, "magnification": 1e6}
    actual = compute_lensed_shapes({name: np.float32([v]) for name, v in columns.items()})
    assert np.isfinite(actual["size"][0])
    assert actual["e1"][0] == 1


@pytest.mark.parametrize(
    ("kind", "inputs", "cosmology"),
    [
        ("star_forming", (-19.3, 0.1, 0.93), COSMOLOGY),
        ("quiescent", (-23.1, 1.1, 0.02), COSMOLOGY),
        ("star_forming", (-21.6, 0.05, 2.5), ag.Cosmology(0.2, 0.6)),
    ],
)
def test_draws_follow_the_model(kind, inputs, cosmology):
    actual = ag.assign_shapes(create_galaxies(*inputs, cosmology=cosmology), backend="cpu")
    model, features = getattr(load_shape_model(), kind), compute_features(*np.array(inputs))
    modulus, log_index = np.hypot(actual["e1"], actual["e2"]), np.log(actual["sersic_index"])
    b = np.exp(features @ model.log_b)
    log_radius = features @ model.log_radius + model.ellipticity_slope * modulus
    residual = (
        np.log(compute_radius(actual, cosmology)) - log_radius - model.index_slope * log_index
    )
    uniforms = [
        (1 - (modulus / MAX_ELLIPTICITY) ** model.a) ** b,
        np.arctan2(actual["e2"], actual["e1"]) / (2 * np.pi) + 0.5,
        stats.norm.cdf(residual / np.exp(features[:2] @ model.log_radius_scatter)),
    ]
    assert min(stats.kstest(values, "uniform").pvalue for values in uniforms) > 1e-3
    assert np.abs(np.corrcoef(uniforms) - np.eye(3)).max() < 0.03
    expected = features @ model.log_index + model.index_scatter * stats.norm.ppf(0.25)
    assert np.quantile(log_index, 0.25) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("g_r", [-0.3, 0.4, 0.9, 1.6])
def test_sizes_extrapolate_to_dwarfs_and_to_all_redshifts(g_r):
    def compute_median(mag_r, redshift):
        return np.median(
            compute_radius(ag.assign_shapes(create_galaxies(mag_r, g_r, redshift, 500)))
        )

    assert 0.1 < compute_median(-8, 0.001) < 2.5
    assert 3 < compute_median(-21, 0.001) < 7
    assert compute_median(-21, 0.001) == pytest.approx(compute_median(-21, 0.05), rel=0.06)
    assert 0.03 < compute_median(-21, 8) < compute_median(-21, 2) < compute_median(-21, 0.5)
    assert np.isfinite(ag.assign_shapes(create_galaxies(-15, g_r, 0, 10))["size"]).all()


def test_shapes_depend_on_the_seed_but_not_on_backend_or_order(galaxies, backend):
    lensed = add_lensing_columns(galaxies)
    expected = ag.assign_shapes(lensed, seed=3, backend="cpu")
    actual = ag.assign_shapes(lensed[:500][::-1], seed=3, backend=backend)[::-1]
    for name in *SHAPE_COLUMNS, *INTRINSIC_COLUMNS, "sersic_index":
        assert_allclose(actual[name], expected[name][:500], rtol=1e-4, atol=1e-5, err_msg=name)
    assert not np.any(ag.assign_shapes(lensed, backend="cpu")["e1"] == expected["e1"])


def test_shapes_after_lensing_are_lensed(galaxies):
    unlensed, actual = ag.assign_shapes(galaxies), ag.assign_shapes(add_lensing_columns(galaxies))
    for name, expected in compute_lensed_shapes(actual.columns).items():
        assert_array_equal(actual[f"{name}_true"], unlensed[name])
        assert_array_equal(actual[name], expected)
        assert np.mean(actual[name] != unlensed[name]) > 0.99


def test_colour_follows_from_the_seds_of_a_table_without_it(galaxies):
    actual = ag.assign_shapes(galaxies[["id", "mag_r", "redshift", "sed_coeffs"]])
    assert_allclose(actual["size"], ag.assign_shapes(galaxies)["size"], rtol=1e-3)


def test_new_seds_drop_the_shapes(galaxies):
    _, halos = draw_lightcone_galaxies(2000, z_max=0.8)
    actual = ag.assign_seds(ag.observe(ag.assign_shapes(galaxies), "wise"), halos, seed=1)
    assert set(actual) == set(galaxies)
    assert not {"shapes", "photometry"} & set(actual.attrs)


def test_command_agrees_with_python(galaxies, run_in_process):
    ag.write_catalog(galaxies, "in.h5")
    run_in_process("shapes in.h5 --seed 2 -o sized.fits")
    run_in_process("observe sized.fits --survey wise --fibre-diameter 3 -o out.h5")
    actual = ag.read_catalog("out.h5")
    expected = ag.observe(ag.assign_shapes(galaxies, seed=2), "wise", fibre_diameter=3)
    assert set(actual) == set(expected)
    for name in expected:
        assert_array_equal(actual[name], expected[name], name)
    assert actual.label("size").unit == "arcsec"


def test_rejects_galaxies_without_colours_or_distances(galaxies):
    box = replace(galaxies[["mag_r", "g_r"]], attrs={"redshift": 0, "cosmology": vars(COSMOLOGY)})
    lensed = add_lensing_columns(galaxies)
    lensed["gamma1"][7] = np.nan
    for catalog, message in [
        (galaxies[["mag_r", "redshift"]], "no column g_r; `addgals seds`"),
        (box, "snapshot at z = 0"),
        (create_galaxies(-20, np.nan, 1, 5), "g_r"),
        (create_galaxies(22, 0.5, 1, 5), "mag_r reaches 22"),
        (create_galaxies(-20, 0.5, -1, 5), "redshift reaches -1"),
        (lensed, "gamma1"),
    ]:
        with pytest.raises(ag.InputError, match=message):
            ag.assign_shapes(catalog)


def test_box_has_the_sizes_of_the_redshift_of_its_magnitudes(galaxies):
    attrs = {"redshift": 0, "cosmology": vars(COSMOLOGY), "seds": {}}
    box = replace(galaxies[["id", "mag_r", "g_r", "sed_coeffs"]], attrs=attrs)
    actual = ag.assign_shapes(ag.observe(box, bands="sdss_r0", redshift=0.5, no_evolution=True))
    lightcone = replace(galaxies, columns=galaxies.columns | {"redshift": np.full(len(box), 0.5)})
    assert_array_equal(actual["size"], ag.assign_shapes(lightcone)["size"])
    assert "fibre_mag_wise_w1" in ag.observe(actual, "wise", redshift=0.5, no_evolution=True)
    with pytest.raises(ag.InputError, match=r"angular sizes of z = 0\.5, not of --redshift"):
        ag.observe(actual, "wise", redshift=1, no_evolution=True)


def test_script_reproduces_the_built_in_model(real_data):
    from bench.default_shapes import fit_shapes, read_galaxies

    actual, expected = fit_shapes(read_galaxies(real_data)), load_shape_model()
    assert_allclose(actual["quiescent_logit"], expected.quiescent_logit, atol=0.02)
    for kind in "star_forming", "quiescent":
        assert_allclose(
            np.hstack([*actual[kind].values()]), np.hstack(getattr(expected, kind)), atol=0.002
        )


def test_script_recovers_a_model_from_its_draws(tmp_path, monkeypatch):
    from astropy.table import Table

    from bench import default_shapes

    rng, count = np.random.default_rng(0), 4000
    is_red, mag_r = np.arange(count) % 2 == 0, rng.uniform(-23, -17, count)
    redshift, g_r = rng.uniform(0.2, 1.5, count), np.where(is_red, 1.1, 0.1)
    drawn = ag.assign_shapes(create_galaxies(mag_r, g_r, redshift, count, ag.Cosmology(0.3, 0.7)))
    modulus = np.hypot(drawn["e1"], drawn["e2"])
    table = Table({"z_peak": redshift, "abs_r01": mag_r, "abs_g01": mag_r + g_r, "abs_u": 2 * g_r})
    table["re"] = drawn["size"] * ((1 + redshift) / 3.2) ** (0.25 * is_red)
    table["axis_ratio"], table["sersic_n"] = (1 - modulus) / (1 + modulus), drawn["sersic_index"]
    for name in "abs_v", "abs_j", "galfit_flag", "f160w", "galfit_mag", "log_mass", "hsc_i":
        table[name] = 0
    (tmp_path / "3dhst").mkdir()
    table.write(tmp_path / "3dhst/cosmos.fits.gz")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["default_shapes", "--data", ".", "--output", "model.json"])
    default_shapes.main()
    document = json.loads((tmp_path / "model.json").read_text())
    for kind, colour in ("star_forming", 0.1), ("quiescent", 1.1):
        actual, expected = ShapeClass(**document[kind]), getattr(load_shape_model(), kind)
        features = compute_features(np.array([-22, -20, -18]), np.array(colour), np.array(0.7))
        assert_allclose(features @ actual.log_radius, features @ expected.log_radius, atol=0.1)
        assert actual.a == pytest.approx(expected.a, abs=0.1)
