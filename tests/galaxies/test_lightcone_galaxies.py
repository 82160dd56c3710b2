"""Galaxies on lightcones, against the luminosity function and against periodic boxes."""

from dataclasses import replace
from itertools import pairwise

import h5py
import numpy as np
import pytest
from astropy import units
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import addgals_gpu as ag
from addgals_gpu.demo.files import write_halo_list, write_snapshot
from addgals_gpu.galaxies import particle_keys
from addgals_gpu.galaxies.allocation import Epochs, fit_smooth_rates
from addgals_gpu.halos.masses import select_hosts, select_lightcone_hosts
from addgals_gpu.pipeline.populate import SimulationInput, create_populate_config, run_populate
from addgals_gpu.pipeline.stats import run_stats
from addgals_gpu.stats.binning import BinOptions
from addgals_gpu.tiling.resources import RunOptions
from tests.support.cones import compute_ra_dec
from tests.support.galaxies import DEFAULT_MODEL, MODEL, assert_same_catalogs
from tests.support.models import COSMOLOGY, NO_HALOS, TRAINED, add_classes

REDSHIFTS = np.linspace(0, 1.5, 3001)
FUNCTION = DEFAULT_MODEL.luminosity_function
TABLE = [-22, -18], [1e-3, 1e-3]
DISTANCES = COSMOLOGY.to_astropy().comoving_distance(REDSHIFTS).to_value(units.Mpc) * COSMOLOGY.h


def compute_distance(redshift):
    return np.interp(redshift, REDSHIFTS, DISTANCES)


def compute_absolute_limit(apparent, redshift):
    return (
        apparent
        - 25
        - 5 * np.log10(compute_distance(redshift) * (1 + redshift))
        + 2.5 * np.log10(1.1)
    )


def compute_solid_angle(width):
    return np.radians(width) * 2 * np.sin(np.radians(width / 2))


def create_random_lightcone(path, k, width, z_range, seed=0, wave=None):
    """Random particles in a square on the equator. `wave` gives their 1 + δ by distance."""
    rng, (near, far), mass = np.random.default_rng(seed), compute_distance(z_range), 1.8e13 / k
    mean = COSMOLOGY.mean_density / mass * compute_solid_angle(width) * (far**3 - near**3) / 3
    radius = np.cbrt(rng.uniform(near**3, far**3, rng.poisson(mean * (2 if wave else 1))))
    if wave:
        radius = radius[2 * rng.random(len(radius)) < wave(radius)]
    ra = np.radians(rng.uniform(0, width, len(radius)))
    sin_dec = rng.uniform(-1, 1, len(radius)) * np.sin(np.radians(width / 2))
    cos_dec = np.sqrt(1 - sin_dec**2)
    with h5py.File(path, "w") as file:
        direction = np.column_stack([cos_dec * np.cos(ra), cos_dec * np.sin(ra), sin_dec])
        file["position"] = np.float32(radius[:, None] * direction)
        file["velocity"] = np.float32(rng.normal(0, 300, direction.shape))
    return ag.open_lightcone(
        path,
        particle_mass=mass,
        cosmology=COSMOLOGY,
        input_footprint=f"ra=0:{width},dec={-width / 2}:{width / 2}",
        input_redshifts=z_range,
    )


def compute_expected_counts(z_edges, width, limit, function=FUNCTION):
    """Eq. 3 in each bin of redshift, for a limit that is a function of redshift."""
    counts = []
    for bounds in pairwise(z_edges):
        fine = np.linspace(*bounds, 9)
        density = [function.cumulative(limit(z), z) for z in (fine[1:] + fine[:-1]) / 2]
        counts.append(
            np.dot(density, np.diff(compute_distance(fine) ** 3)) * compute_solid_angle(width) / 3
        )
    return np.array(counts)


def assert_poisson(actual, mean, variance=1.0):
    deviation = (actual - mean) / np.sqrt(variance * mean)
    assert np.abs(deviation).max() < 4
    assert abs(actual.sum() - mean.sum()) < 4 * np.sqrt(mean.sum())
    assert stats.chi2.sf(np.sum(deviation**2), len(mean)) > 1e-3


# The built-in model favours the chance peaks of random particles, which adds to the variance of
# n(z). One that does not depend on density gives a Poisson sample.
PEAK_VARIANCE = 2.0
CLASSES = add_classes(DEFAULT_MODEL)
UNBIASED_MODEL = replace(
    DEFAULT_MODEL, rates=replace(CLASSES.rates, coefficients=0 * CLASSES.rates.coefficients)
)
SURVEY = {"joins": [0.2], "apparent_limit": 19.5, "max_fraction": 0.2, "tile_size": 300}


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    """Two resolutions joined at z = 0.2, to r = 19.5."""
    directory = tmp_path_factory.mktemp("cones")
    lightcones = [
        create_random_lightcone(directory / "near.h5", 90, 8, (0, 0.21)),
        create_random_lightcone(directory / "far.h5", 30, 8, (0.19, 0.35), seed=1),
    ]
    return lightcones, ag.populate_lightcone(lightcones, [NO_HALOS] * 2, **SURVEY)


def compute_survey_limit(redshift):
    grid = np.linspace(-23, -8, 1501)
    max_density = 0.2 * COSMOLOGY.mean_density * (90 if redshift < 0.2 else 30) / 1.8e13
    cap = np.interp(max_density, FUNCTION.cumulative(grid, redshift), grid)
    return min(cap, compute_absolute_limit(19.5, redshift))


def test_n_of_z_follows_the_luminosity_function_across_slices_and_the_join(survey):
    edges = np.linspace(0.02, 0.35, 67)  # several bins to a slice, and one edge on the join
    mean = compute_expected_counts(edges, 8, compute_survey_limit)
    assert_poisson(np.histogram(survey[1]["redshift"], edges)[0], mean, PEAK_VARIANCE)
    catalog = ag.populate_lightcone(survey[0], [NO_HALOS] * 2, model=UNBIASED_MODEL, **SURVEY)
    assert_poisson(np.histogram(catalog["redshift"], edges)[0], mean)


def test_number_counts_follow_the_luminosity_function(survey):
    catalog, limits = survey[1], np.arange(15.5, 19.6, 0.25)
    apparent = catalog["mag_r"] - compute_absolute_limit(0, catalog["redshift"])
    assert 19.499 < apparent.max() < 19.5001
    edges = np.linspace(0, 0.35, 15)
    brighter = [
        compute_expected_counts(
            edges, 8, lambda z, m=m: min(compute_survey_limit(z), compute_absolute_limit(m, z))
        ).sum()
        for m in limits
    ]
    assert_poisson(np.histogram(apparent, limits)[0], np.diff(brighter))


def test_the_cap_is_stored_as_completeness(survey):
    table = survey[1].tables["completeness"]
    table = table[(table["redshift"] > 0.005) & (np.abs(table["redshift"] - 0.2) > 1e-6)]
    limits = [compute_survey_limit(z) for z in table["redshift"]]
    assert_allclose(table["mag_limit"], limits, atol=0.01)
    fractions = [
        np.divide(*FUNCTION.cumulative([limit, compute_absolute_limit(19.5, z)], z))
        for limit, z in zip(limits, table["redshift"], strict=True)
    ]
    assert_allclose(table["completeness"], fractions, rtol=0.01)
    assert table["completeness"][0] < 0.3
    assert table["completeness"][-1] == 1


def test_columns_match_their_definitions(survey):
    lightcones, catalog = survey
    assert (np.diff(catalog["mag_r"]) >= 0).all()
    assert_array_equal(catalog["id"], np.arange(len(catalog)))
    distance = np.linalg.norm(np.float64(catalog["position"]), axis=1)
    assert_allclose(compute_distance(catalog["redshift"]), distance, rtol=1e-4)
    assert_allclose([catalog["ra"], catalog["dec"]], compute_ra_dec(catalog["position"]), atol=1e-9)
    outward = (catalog["position"] * catalog["velocity"]).sum(axis=1) / distance
    assert_allclose(
        1 + catalog["redshift_obs"], (1 + catalog["redshift"]) * (1 + outward / 299792.458)
    )
    for lightcone, mask in zip(
        lightcones, [catalog["redshift"] < 0.2, catalog["redshift"] >= 0.2], strict=True
    ):
        particles, rows = lightcone.read(0, len(lightcone)), catalog["particle_id"][mask]
        assert len(set(rows)) == len(rows)
        assert_array_equal(catalog["position"][mask], particles.position[rows])
        assert_array_equal(catalog["velocity"][mask], particles.velocity[rows])
    assert_array_equal(catalog["simulation"], catalog["redshift"] >= 0.2)
    assert catalog.attrs["settings"]["joins"] == [0.2]
    assert catalog.attrs["edges"]["treatment"] == ["corrected"] * 2


def test_evolution_within_a_slice_leaves_no_sawtooth(tmp_path):
    """Many bright galaxies that evolve fast, whose n(z) would jump from slice to slice."""
    function = MODEL.luminosity_function
    boosted = replace(function, phi=tuple(40 * np.array(function.phi)), phi_bright=0, q=9.0)
    lightcone = create_random_lightcone(tmp_path / "cone.h5", 30, 10, (0.2, 0.3))
    settings = {"mag_limit": -22.3, "luminosity_function": boosted}
    catalog = ag.populate_lightcone(lightcone, NO_HALOS, **settings)
    edges = np.linspace(0.2, 0.3, 21)
    density = [boosted.cumulative(-22.3, z) for z in (edges[1:] + edges[:-1]) / 2]
    mean = density * np.diff(compute_distance(edges) ** 3) * compute_solid_angle(10) / 3
    assert_poisson(np.histogram(catalog["redshift"], edges)[0], mean, PEAK_VARIANCE)


def test_magnitudes_follow_a_steep_table_within_the_wide_bins_of_classes(tmp_path):
    table = ag.TabulatedLuminosityFunction([-20.37, -19.9], [1e-4, 3.0], redshift=0.05)
    lightcone = create_random_lightcone(tmp_path / "cone.h5", 60, 40, (0.03, 0.05))
    static = {"q": 0, "q_linear": 0}
    catalog = ag.populate_lightcone(
        lightcone, NO_HALOS, mag_limit=-20, luminosity_function=table, luminosity_parameters=static
    )
    fractions = table.cumulative(np.float64(catalog["mag_r"]), 0) / table.cumulative(-20, 0)
    assert len(catalog) > 3000
    assert stats.kstest(fractions, "uniform").pvalue > 1e-3


def test_a_users_table_evolves_from_its_redshift_and_caps_the_depth(tmp_path, caplog):
    grid = np.linspace(-25, -18.5, 66)
    function = replace(FUNCTION, faint_slope_evolution=0)  # a table keeps its shape
    rows = np.column_stack([grid, function.compute_differential_density(grid, 0.1)])
    np.savetxt(tmp_path / "lf.txt", rows, header="z = 0.1\nmag_r phi")
    table = ag.read_luminosity_function(tmp_path / "lf.txt")
    lightcone = create_random_lightcone(tmp_path / "cone.h5", 30, 3, (0.9, 1.0))
    catalog = ag.populate_lightcone(
        lightcone, NO_HALOS, apparent_limit=25, luminosity_function=table
    )
    for limit in -22.0, -20.0:
        expected = compute_expected_counts([0.9, 1.0], 3, lambda z, limit=limit: limit, function)[0]
        assert abs((catalog["mag_r"] < limit).sum() - expected) < 4 * np.sqrt(expected)
    end = -18.5 + FUNCTION.compute_shift(1.0)
    assert_allclose(catalog.tables["completeness"]["mag_limit"], end)
    assert np.isnan(catalog.tables["completeness"]["completeness"]).all()
    assert f"lf.txt ends at {end:.4g}" in caplog.text


def test_clustering_is_measured_with_the_randoms_of_the_pixel_directory(build_lightcone, tmp_path):
    simulation = SimulationInput(build_lightcone("cone.h5", buffer=10).files[0])
    run_populate(
        [simulation],
        tmp_path / "sky",
        RunOptions(backend="cpu"),
        create_populate_config(randoms=10),
    )
    options = {
        "selection": {},
        "bins": BinOptions((0.2, 1.0, 4.0)),
        "backend": "cpu",
        "overwrite": False,
    }
    options |= {"randoms": tmp_path / "sky/randoms", "jackknife": 0}
    real, observed = (
        run_stats("xi", tmp_path / "sky", None, redshift_space=is_redshift_space, **options)["xi"]
        for is_redshift_space in (None, True)
    )
    assert real[0] > 1.5 * observed[0] > observed[1] > 0.3  # motions blur the smallest scales
    with pytest.raises(ag.InputError, match="takes only periodic boxes"):
        ag.stats.luminosity_function(ag.read_catalog(tmp_path / "sky"), [-22, -20])


def test_radial_modes_are_preserved(tmp_path):
    def compute_overdensity(radius):
        return 1 + 0.25 * np.sin(radius / 25)

    lightcone = create_random_lightcone(
        tmp_path / "cone.h5", 30, 12, (0, 0.2), wave=compute_overdensity
    )
    catalog = ag.populate_lightcone(lightcone, NO_HALOS, model=CLASSES, mag_limit=-19.5)
    edges = np.linspace(0.07, 0.2, 27)
    contrast = np.histogram(catalog["redshift"], edges)[0] / compute_expected_counts(
        edges, 12, lambda z: -19.5
    )
    bias = stats.linregress(
        compute_overdensity(compute_distance((edges[1:] + edges[:-1]) / 2)), contrast
    ).slope
    assert bias > 1.15  # the model favours dense regions; slices normalised by their mass give 1


@pytest.fixture
def build_lightcone(simulation, tmp_path):
    write_snapshot(simulation[0], tmp_path / "snapshot.hdf5")
    write_halo_list(simulation[1], tmp_path / "halos.list")

    def build_file(name, **options):
        settings = {"z_max": 0.025, "footprint": "ra=0:90,dec=0:90", "observer": (7, 30, 19)}
        settings["rotations"] = "never"  # so that the density is that of the box everywhere
        paths = tmp_path / "snapshot.hdf5", tmp_path / name
        return ag.build_lightcone(*paths, halos=tmp_path / "halos.list", **settings | options)

    return build_file


def test_r_delta_is_exact_with_a_buffer_and_unbiased_without(
    simulation, build_lightcone, monkeypatch
):
    particles, measured = simulation[0], []
    box_r_delta = ag.measure_density(particles)["r_delta"]
    catalog = ag.populate_lightcone(build_lightcone("buffered.h5", buffer=12), tile_size=50)
    assert catalog.attrs["edges"] == {"treatment": ["buffer"], "corrected_particles": [0]}
    non_centrals = catalog[~catalog["central"]]
    assert_allclose(
        non_centrals["r_delta"],
        box_r_delta[non_centrals["particle_id"] % len(particles)],
        rtol=1e-4,
    )

    def record_tile(domain, tiles, tile, *arguments):
        record = measure_tile(domain, tiles, tile, *arguments)
        measured.append((tiles.read_column(tile, "position")[record["rows"]], record["r_delta"]))
        return record

    measure_tile = particle_keys._measure_tile
    monkeypatch.setattr(particle_keys, "_measure_tile", record_tile)
    unbuffered = build_lightcone("bare.h5", buffer=0)
    assert ag.populate_lightcone(unbuffered, tile_size=80).attrs["edges"]["treatment"] == [
        "corrected"
    ]
    position, corrected = map(np.concatenate, zip(*measured, strict=True))
    lightcone = unbuffered.read(0, len(unbuffered))
    corrected = corrected[np.lexsort(position.T)][np.argsort(np.lexsort(lightcone.position.T))]
    expected, k = (
        box_r_delta[lightcone.id % len(particles)],
        round(1.8e13 / particles.particle_mass),
    )
    naive = ag.kth_neighbor_distance(lightcone.position, k)
    near_edge = unbuffered.region.compute_signed_distance(lightcone.position) < 1
    bias, naive_bias = (np.log(r / expected)[near_edge].mean() for r in (corrected, naive))
    assert naive_bias > 0.1
    assert abs(bias) < 0.03


def test_unclustered_particles_have_one_r_delta_up_to_the_edge(tmp_path):
    lightcone = create_random_lightcone(tmp_path / "cone.h5", 60, 40, (0.03, 0.05))
    catalog = ag.populate_lightcone(lightcone, NO_HALOS, model=UNBIASED_MODEL, mag_limit=-15)
    depth = lightcone.region.compute_signed_distance(catalog["position"])
    inner = catalog["r_delta"][depth > 6].mean()
    for low, high in pairwise([0, 1, 2, 4]):
        actual = catalog["r_delta"][(depth >= low) & (depth < high)].mean()
        assert actual == pytest.approx(inner, rel=0.01)


@pytest.mark.parametrize("model", [MODEL, TRAINED], ids=["paper", "classes"])
def test_no_step_where_the_snapshot_changes(simulation, tmp_path, model):
    """The farther snapshot is far less clustered, and has no halos."""
    particles, halos = simulation
    rows = np.arange(0, len(particles), 7)
    near = replace(particles, position=particles.position[rows], velocity=particles.velocity[rows])
    near = replace(near, particle_mass=near.particle_mass * len(particles) / len(rows))
    blur = np.random.default_rng(0).normal(0, 0.7, near.position.shape)
    far = replace(near, position=np.float32(near.position + blur), redshift=0.2)
    for name, snapshot, halo_list in (
        ("a", near, halos),
        ("b", far, replace(halos[:0], redshift=0.2)),
    ):
        write_snapshot(snapshot, tmp_path / f"{name}.hdf5")
        write_halo_list(halo_list, tmp_path / f"{name}.list")
    files = [[tmp_path / (name + end) for name in "ab"] for end in (".hdf5", ".list")]
    extent = {"z_min": 0.08, "z_max": 0.12, "footprint": "ra=10:50,dec=5:35", "buffer": 10}
    lightcone = ag.build_lightcone(files[0], tmp_path / "cone.h5", halos=files[1], **extent)
    settings = {"mag_limit": -19.5, "luminosity_function": FUNCTION}
    catalog = ag.populate_lightcone(lightcone, model=model, **settings)
    edges = np.array([0.08, np.interp(lightcone.shell_edges[0], DISTANCES, REDSHIFTS), 0.12])
    mean = (
        compute_expected_counts(edges, 1, lambda z: -19.5)
        / compute_solid_angle(1)
        * lightcone.region.footprint.fraction
    )
    position = lightcone.read(0, len(lightcone)).position
    matter = np.histogram(
        np.linalg.norm(position[lightcone.region.contains(position)], axis=1),
        compute_distance(edges),
    )[0]
    matter = matter * near.particle_mass / COSMOLOGY.mean_density
    matter /= (
        4 / 3 * np.pi * lightcone.region.footprint.fraction * np.diff(compute_distance(edges) ** 3)
    )
    assert_poisson(np.histogram(catalog["redshift"], edges)[0], 4 * np.pi * mean * matter)


def test_centrals_are_at_their_hosts_for_any_worker_count(build_lightcone, tmp_path):
    lightcone = build_lightcone("cone.h5", buffer=10)
    settings = {"footprint": "ra=10:80,dec=0:60", "z_min": 0.005, "tile_size": 80}
    catalog = ag.populate_lightcone(lightcone, **settings)
    assert_same_catalogs(
        ag.populate_lightcone(lightcone, workers=2, scratch=tmp_path, **settings), catalog
    )
    assert 10 <= catalog["ra"].min() < catalog["ra"].max() < 80
    assert 0.005 <= catalog["redshift"].min() < catalog["redshift"].max() < 0.025
    halos = ag.open_halo_lightcone(lightcone.files[0], lightcone).read(min_mass=6e12)
    (ra, dec), distance = compute_ra_dec(halos.position), np.linalg.norm(halos.position, axis=1)
    inside = (ra > 10) & (ra < 80) & (dec > 0) & (dec < 60) & halos.is_host
    halos = halos[
        inside & (distance > compute_distance(0.005)) & (distance < compute_distance(0.025))
    ]
    centrals = catalog[catalog["central"]]
    centrals = centrals[np.argsort(centrals["halo_id"])]
    assert_array_equal(centrals["halo_id"], np.sort(halos.id))
    assert_array_equal(centrals["position"], halos.position[np.argsort(halos.id)])
    mean = DEFAULT_MODEL.compute_central_magnitude(centrals["halo_mass"], 0.02)
    scatter = DEFAULT_MODEL.centrals.get_scatter(0.02)
    assert stats.kstest(centrals["mag_r"] - mean, stats.norm(0, scatter).cdf).pvalue > 1e-3


def test_hosts_are_converted_at_their_own_epoch():
    redshifts = np.array([0.03, 0.5, 1.23])
    position = compute_distance(redshifts)[:, None] * [1, 0, 0]
    halos = ag.Halos(
        id=[0, 1, 2], position=position, velocity=position, mass=[1e14] * 3, mass_definition="200c"
    )
    actual = select_lightcone_hosts(halos, "vir", COSMOLOGY)
    for row, redshift in enumerate(redshifts):
        expected = select_hosts(
            replace(halos[[row]], redshift=redshift, cosmology=COSMOLOGY), "vir"
        )
        assert_allclose(
            [actual.mass[row], actual.radius[row]], [*expected.mass, *expected.radius], rtol=2e-3
        )


def test_smooth_rates_follow_evolution_but_not_radial_modes():
    redshift = np.linspace(0.01, 1, 60)
    particles = 1e8 * redshift**2
    expected = np.column_stack([0.3 * (1 + redshift) ** -3, 0.01 * (1 + redshift), 0 * redshift])
    counts = particles[:, None] * expected * (1 + 0.1 * np.sin(70 * redshift))[:, None]
    fitted = fit_smooth_rates(
        np.random.default_rng(0).poisson(counts), particles, Epochs(redshift, False)
    )
    assert_allclose(fitted[10:], expected[10:], rtol=0.03)


def test_populates_a_native_gadget_lightcone(real_data):
    lightcone = ag.open_lightcone(real_data / "nbody/low/lightcone")
    catalog = ag.populate_lightcone(lightcone, NO_HALOS, apparent_limit=17.77)
    assert catalog.attrs["edges"]["treatment"] == ["corrected"]
    depth = lightcone.region.compute_signed_distance(catalog["position"])
    particles = lightcone.region.compute_signed_distance(lightcone.read(0, len(lightcone)).position)
    assert (depth < 1.5).mean() == pytest.approx((particles < 1.5).mean(), rel=0.25)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"footprint": "ra=0:20,dec=0:2"}, "does not contain ra=0:20"),
        ({"z_max": 0.4}, "far.h5 covers .* which does not contain"),
        ({"joins": [0.15]}, "far.h5 covers"),
        ({"joins": [0.1, 0.2]}, "1 join"),
        ({"z_min": 0.205}, "redshifts must increase"),
        ({"apparent_limit": -19}, "such as 17.7"),
        ({"model": replace(MODEL, max_redshift=0.3)}, "lightcone of .*far.h5 has redshift 0.35"),
        ({"max_fraction": 2}, "at most 1"),
        ({"halos": None}, "contains no halos"),
        ({"halos": [replace(NO_HALOS, box_size=5)] * 2}, "periodic box"),
        ({"luminosity_function": ag.TabulatedLuminosityFunction(*TABLE)}, "state its redshift"),
        (
            {
                "mag_limit": -17,
                "luminosity_function": ag.TabulatedLuminosityFunction(*TABLE, redshift=0.1),
            },
            "ends at magnitude -18",
        ),
    ],
)
def test_rejects_invalid_input(survey, settings, message):
    with pytest.raises(ag.InputError, match=message):
        ag.populate_lightcone(survey[0], **{"halos": [NO_HALOS] * 2, "joins": [0.2]} | settings)
