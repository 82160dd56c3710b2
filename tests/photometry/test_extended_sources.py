"""Fibre magnitudes and noise against a convolved image, and the effects of magnification."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, special

import addgals_gpu as ag
from addgals_gpu.backend import get_backend, to_host
from addgals_gpu.photometry.completeness import SourceEffects, compute_required_depth
from addgals_gpu.photometry.interpolation import GridInterpolator
from addgals_gpu.photometry.profiles import ProfileCalculator
from addgals_gpu.photometry.surveys import SURVEY_BANDS, Band, DepthMap, Survey
from addgals_gpu.sky.coordinates import angles_to_pixels
from addgals_gpu.stages.observe import ObservationStage
from tests.support.mocks import COSMOLOGY, draw_lightcone_galaxies
from tests.support.photometry import add_lensing_columns, create_identical_galaxies


@pytest.fixture(scope="module")
def galaxies():
    return ag.assign_seds(*draw_lightcone_galaxies(1000, z_max=0.8), backend="cpu")


def convolve_profile(size, axis_ratio, index, seeing, diameter):
    """Return the fibre offset and the noise area over a point source's, from an image."""
    quantiles, angles = (np.arange(1000) + 0.5) / 1000, np.arange(200) * np.pi / 100
    radii = special.gammaincinv(2 * index, quantiles) / special.gammaincinv(2 * index, 0.5)
    points = size * np.outer(radii**index, np.exp(1j * angles))
    pixel = min(seeing, diameter) / 25
    centres = np.arange(-250, 251) * pixel
    edges = np.append(centres - pixel / 2, centres[-1] + pixel / 2)
    image = np.histogram2d(points.real.ravel(), axis_ratio * points.imag.ravel(), [edges] * 2)[0]
    sigma = seeing / 2.3548 / pixel
    image = ndimage.gaussian_filter(image / points.size, sigma, mode="constant")
    coverage = (0.5 + (diameter / 2 - np.hypot(centres[:, None], centres)) / pixel).clip(0, 1)
    return -2.5 * np.log10(np.sum(image * coverage)), 1 / (np.sum(image**2) * 4 * np.pi * sigma**2)


def create_extended_galaxies(band, magnitude, size, ellipticity=0.0, count=50):
    catalog = create_identical_galaxies(magnitude, band, count)
    shapes = {"size": size, "e1": 0.6 * ellipticity, "e2": 0.8 * ellipticity}
    return replace(
        catalog, columns=catalog.columns | {n: np.full(count, v) for n, v in shapes.items()}
    )


def test_interpolation_is_trilinear_and_constant_beyond_the_grid(backend):
    rng = np.random.default_rng(0)
    values, axes = rng.random((19, 4, 2, 7)), [np.linspace(-1, 2, n) for n in (4, 2, 7)]
    points = rng.uniform(-1.5, 2.5, (3, 300)).astype(np.float32)
    backend = get_backend(backend)
    actual = GridInterpolator(axes, values, backend).interpolate_values(
        *map(backend.asarray, points)
    )
    nodes = (points + 1) / 3 * [[3], [1], [6]]
    expected = [ndimage.map_coordinates(v, nodes, order=1, mode="nearest") for v in values]
    assert_allclose(to_host(actual), expected, atol=0.006)


@pytest.mark.parametrize(
    ("size", "axis_ratio", "index", "seeing", "diameter"),
    [
        (0.0, 1.0, 1.0, 1.0, 1.5),
        (0.31, 0.55, 1.0, 0.83, 1.5),
        (1.1, 0.8, 4.0, 1.0, 1.5),
        (2.3, 0.12, 0.5, 0.7, 1.5),
        (0.7, 0.33, 6.0, 1.4, 3.0),
        (0.25, 0.4, 1.7, 0.13, 0.5),
        (4.0, 0.6, 2.6, 6.1, 2.0),
    ],
)
def test_profile_agrees_with_a_convolved_image(size, axis_ratio, index, seeing, diameter):
    calculator = ProfileCalculator([seeing], [seeing], diameter, get_backend("cpu"))
    offset, area = calculator.compute_factors(*np.float32([[size], [axis_ratio], [index]]))
    expected_offset, expected_area = convolve_profile(size, axis_ratio, index, seeing, diameter)
    assert offset.item() == pytest.approx(expected_offset, abs=0.01)
    assert area.item() == pytest.approx(expected_area, rel=0.015)


@pytest.mark.parametrize("name", ["lsst_y1_i", "des_dr2_g"])
def test_sky_variance_scales_with_the_noise_area(name, backend):
    band, survey = SURVEY_BANDS[name], name[:-2]
    extended = create_extended_galaxies(name, band.limit, 0.9, ellipticity=1 / 3)
    actual = ag.observe(extended, survey, bands="galex-nuv", backend=backend)
    point = ag.observe(extended[["sed_coeffs", "id"]], survey, backend="cpu")
    offset, area = convolve_profile(0.9, 0.5, 1, band.seeing, 1.5)
    area /= convolve_profile(band.source_size, 1, 1, band.seeing, 1.5)[1]
    flux = 10 ** (0.4 * (22.5 - band.limit))
    expected = np.sqrt((flux + band.sky_flux * area) / (flux + band.sky_flux))
    assert expected > 1.1
    assert_allclose(actual[f"flux_err_{name}"] / point[f"flux_err_{name}"], expected, rtol=0.005)
    assert_allclose(actual[f"fibre_mag_{name}"], band.limit + offset, atol=0.01)
    default_offset = actual["fibre_mag_galex_nuv"] - actual["mag_true_galex_nuv"]
    assert_allclose(default_offset, convolve_profile(0.9, 0.5, 1, 1.0, 1.5)[0], atol=0.01)
    assert not any(column.startswith("fibre") for column in point)


def test_survey_file_states_its_seeing_and_the_size_of_its_limit(tmp_path):
    path, text = tmp_path / "mine.yaml", "bands: {r: {filter: sdss_r0, limit: 23, scatter: 0, %s}}"
    path.write_text(text % "seeing: 0.6, source_size: 1.2")
    actual = ag.observe(create_extended_galaxies("sdss_r0", 23, 1.2), path, fibre_diameter=2)
    assert_allclose(10 ** (0.4 * (22.5 - 23)) / actual["flux_err_mine_r"], 10, rtol=0.005)
    assert_allclose(
        actual["fibre_mag_mine_r"], 23 + convolve_profile(1.2, 1, 1, 0.6, 2)[0], atol=0.01
    )
    for entry in "seeing: 0", "source_size: -1":
        path.write_text(text % entry)
        with pytest.raises(ag.InputError, match=r"mine\.yaml.* and 60 arcsec"):
            ag.observe(actual, path)


def test_rejects_invalid_sizes_and_fibres(galaxies):
    for catalog, options, message in [
        (galaxies, {"fibre_diameter": 2}, "--fibre-diameter requires the sizes"),
        (galaxies, {"fibre_diameter": 0}, "0.1 to 60 arcsec"),
        (create_extended_galaxies("sdss_r0", 20, -1), {}, "size reaches -1"),
        (create_extended_galaxies("sdss_r0", 20, np.nan), {}, "size"),
        (create_extended_galaxies("sdss_r0", 20, 1, ellipticity=5), {}, "e1 reaches 3"),
    ]:
        with pytest.raises(ag.InputError, match=message):
            ag.observe(catalog, "wise", **options)


def test_magnification_precedes_noise_and_cuts(galaxies, backend):
    lensed = add_lensing_columns(galaxies)
    options = {"limits": {"w1": 19}, "incomplete": True, "band_shift": 0}
    actual = ag.observe(lensed, "wise", **options, backend=backend)
    coeffs = galaxies["sed_coeffs"] * lensed["magnification"][:, None]
    brightened = replace(galaxies, columns=galaxies.columns | {"sed_coeffs": coeffs})
    expected = ag.observe(brightened, "wise", **options, backend="cpu")
    assert_array_equal(actual["id"], expected["id"])
    assert 0 < len(actual) < len(galaxies)
    assert_allclose(actual["mag_wise_w1"], expected["mag_wise_w1"], atol=1e-4)
    unlensed = ag.observe(galaxies, bands="wise_w1", band_shift=0)[actual["id"]]
    assert_allclose(actual["abs_mag_wise_w1"], unlensed["abs_mag_wise_w1"], atol=1e-4)


def test_new_sizes_drop_only_the_photometry_of_the_old_ones(galaxies, caplog):
    without_sizes = ag.observe(galaxies, "wise", limits={"w1": 19}, incomplete=True)
    assert_array_equal(ag.assign_shapes(without_sizes)["mag_wise_w1"], without_sizes["mag_wise_w1"])
    assert "drawn without sizes" in caplog.text
    sized = ag.assign_shapes(galaxies)
    actual = ag.assign_shapes(ag.observe(sized, "wise"), seed=1)
    assert set(actual) - set(sized) == {"mag_true_wise_w1", "mag_true_wise_w2"}
    with pytest.raises(ag.InputError, match="cut on noise that depends on its present sizes"):
        ag.assign_shapes(ag.observe(sized, "wise", limits={"w1": 19}, incomplete=True))


def test_new_magnifications_drop_the_apparent_magnitudes(galaxies):
    sized = ag.assign_shapes(galaxies)
    observed = ag.observe(sized, "wise", band_shift=0)
    actual = ObservationStage.remove_stale_outputs(observed, {"magnification"})
    assert set(actual) - set(sized) == {"abs_mag_wise_w1", "abs_mag_wise_w2"}
    cut = ag.observe(sized, "wise", limits={"w1": 19}, incomplete=True)
    with pytest.raises(ag.InputError, match="cut on magnitudes that lensing changes"):
        ObservationStage.remove_stale_outputs(cut, {"magnification"})


def test_required_depth_includes_large_and_magnified_galaxies():
    config, seds = (
        ObservationStage.from_options("euclid", limits={"vis": 24}).config,
        np.ones((1, 5)),
    )
    point, extended, magnified = (
        compute_required_depth(config, seds, (0.5, 0.5), COSMOLOGY, effects)
        for effects in (SourceEffects(), SourceEffects(True), SourceEffects(False, 0.3))
    )
    assert extended > point + 0.5
    assert magnified == pytest.approx(point + 0.3, abs=0.011)


def test_galaxy_deflected_out_of_a_depth_map_has_the_depth_of_its_true_position(galaxies):
    pixels = np.unique(angles_to_pixels(galaxies["ra"], galaxies["dec"], 64))
    depth_map = DepthMap(64, pixels, np.full(len(pixels), 21.0), Path("depth.fits"))
    survey = Survey("mine", (Band.from_limit("r", "sdss_r0", 23, depth_map=depth_map),))
    columns = {"ra_true": galaxies["ra"], "dec_true": galaxies["dec"], "ra": galaxies["ra"] + 90}
    deflected = replace(galaxies, columns=galaxies.columns | columns)
    options = {"limits": {"r": 22}, "incomplete": True}
    actual, expected = (ag.observe(source, survey, **options) for source in (deflected, galaxies))
    assert len(expected) > 0
    assert_array_equal(actual["flux_err_mine_r"], expected["flux_err_mine_r"])
