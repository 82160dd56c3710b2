"""The statistics of a box's galaxies do not depend on its tiles."""

import importlib.util
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import fft, stats

import addgals_gpu as ag
from addgals_gpu.backend import get_backend
from addgals_gpu.galaxies.allocation import count_keys, draw_tile_galaxy_counts, fit_to_key_counts
from addgals_gpu.galaxies.placement import TilePopulator
from addgals_gpu.halos.masses import select_hosts
from addgals_gpu.model.particle_classes import DensityGrid, ParticleClassifier, compute_mean_r_delta
from bench.tools import draw_halo_cloud
from tests.support import oracles
from tests.support.galaxies import MODEL, assert_follows_the_model, assert_same_catalogs
from tests.support.models import COSMOLOGY, NO_HALOS, TRAINED


def create_lognormal_box(count, box_size, mesh_size=96):
    rng = np.random.default_rng(0)
    k = np.sqrt(
        sum(
            np.ix_(
                fft.fftfreq(mesh_size) ** 2,
                fft.fftfreq(mesh_size) ** 2,
                fft.rfftfreq(mesh_size) ** 2,
            )
        )
    )
    k[0, 0, 0] = np.inf
    field = fft.irfftn(fft.rfftn(rng.normal(size=(mesh_size,) * 3)) * k**-1.1)
    density = np.exp(1.8 * field / field.std()).ravel()
    cells = np.repeat(np.arange(mesh_size**3), rng.multinomial(count, density / density.sum()))
    position = np.column_stack(np.unravel_index(cells, (mesh_size,) * 3)) + rng.random((count, 3))
    return ag.Particles(
        position=np.float32(position * box_size / mesh_size),
        particle_mass=COSMOLOGY.mean_density * box_size**3 / count,
        box_size=box_size,
        redshift=0.1,
        cosmology=COSMOLOGY,
    )


def find_cells(position, box_size, mesh_size):
    return np.ravel_multi_index(
        np.int64(position * (mesh_size / box_size)).T, (mesh_size,) * 3, "clip"
    )


def measure_longest_modes(position, box_size):
    counts = np.bincount(find_cells(position, box_size, 16), minlength=16**3).reshape(16, 16, 16)
    return fft.fftn(counts / len(position))[np.ix_(*[[0, 1, -1]] * 3)].ravel()[1:]


def test_large_scale_bias_is_that_of_one_domain_where_eq_5_fails():
    particles = create_lognormal_box(3_000_000, 192)
    # Many bright galaxies, so that their shot noise is well below 2%.
    abundant = ag.TabulatedLuminosityFunction([-22.5, -21.5], [0.035, 0.035])
    settings = {"model": MODEL, "mag_limit": -21.5, "luminosity_function": abundant}
    untiled, tiled = (ag.populate(particles, NO_HALOS, tile_size=s, **settings) for s in (None, 48))

    # Eq. 5: each domain draws from the same distribution, in proportion to its mass.
    r_delta, rng = ag.measure_density(particles)["r_delta"], np.random.default_rng(1)
    domain = np.uint8(find_cells(particles.position, 192, 4))
    matched_rows = []
    for rows in np.split(np.argsort(domain, kind="stable"), np.bincount(domain).cumsum()[:-1]):
        targets = rng.choice(untiled["r_delta"], round(len(untiled) * len(rows) / len(particles)))
        matched_rows.append(rows[ag.match_density(targets, r_delta[rows])])

    matter = measure_longest_modes(particles.position, 192)

    def measure_bias(position):
        return (
            np.vdot(matter, measure_longest_modes(position, 192)).real
            / np.vdot(matter, matter).real
        )

    untiled_bias, tiled_bias = measure_bias(untiled["position"]), measure_bias(tiled["position"])
    paper_bias = measure_bias(particles.position[np.hstack(matched_rows)])
    assert tiled_bias == pytest.approx(untiled_bias, rel=0.02)
    assert paper_bias != pytest.approx(untiled_bias, rel=0.06)

    if importlib.util.find_spec("kcorrect"):
        centres = particles.position[np.argsort(r_delta)[:600_000:300]]
        halos = ag.Halos(
            id=np.arange(2000), position=centres, velocity=centres, mass=np.full(2000, 1e13)
        )
        coloured = (ag.assign_seds(catalog, halos, r_corr=0.8) for catalog in (untiled, tiled))
        red = [
            measure_bias(ag.stats.select(catalog, colour="red")["position"]) for catalog in coloured
        ]
        assert red[1] == pytest.approx(red[0], rel=0.02)
        assert red[0] > 1.1 * untiled_bias


def test_tiles_follow_the_luminosity_function_and_the_density_model(simulation):
    catalogs = [ag.populate(*simulation, model=MODEL, seed=seed, tile_size=23) for seed in range(8)]
    assert_follows_the_model(catalogs, 45.0**3, 0)
    assert {len(catalog) for catalog in catalogs} == {len(ag.populate(*simulation, model=MODEL))}


def test_centrals_and_halos_do_not_depend_on_the_tiles(simulation):
    particles, halos = simulation
    untiled, tiled = (ag.populate(particles, halos, mag_limit=-18, tile_size=s) for s in (None, 15))
    assert (np.diff(tiled["mag_r"]) >= 0).all()
    assert_array_equal(tiled["id"], np.arange(len(untiled)))
    for name in set(untiled) - {"id"}:
        assert_array_equal(
            tiled[tiled["central"]][name], untiled[untiled["central"]][name], strict=True
        )
    non_centrals = tiled[~tiled["central"]]
    rows = non_centrals["particle_id"]
    assert len(set(rows)) == len(rows)
    assert_array_equal(non_centrals["position"], particles.position[rows])
    assert_array_equal(non_centrals["velocity"], particles.velocity[rows])
    assert_array_equal(non_centrals["r_delta"], ag.measure_density(particles)["r_delta"][rows])
    depth = [
        oracles.compute_separations(halos.position, p, 45) / halos.radius
        for p in non_centrals["position"]
    ]
    assert_array_equal(
        non_centrals["halo_id"], np.where(np.min(depth, 1) < 1, np.argmin(depth, 1), -1)
    )


def test_classes_are_those_of_one_domain(simulation, monkeypatch):
    read_keys, actual = TilePopulator.read_keys, {}

    def record_classes(populator):
        classes, r_delta = read_keys(populator)
        position = populator.tiles.read_column(populator.tile, "position")
        actual.update(zip(map(bytes, position), classes.tolist(), strict=True))
        return classes, r_delta

    monkeypatch.setattr(TilePopulator, "read_keys", record_classes)
    position = draw_halo_cloud(30_000, 130)
    particles = replace(simulation[0], position=position, velocity=None, id=None, box_size=130)
    particles = replace(particles, particle_mass=6e11)
    halos = replace(simulation[1], position=position[: len(simulation[1])], box_size=130)
    settings = {"model": TRAINED, "mag_limit": -21}
    ag.populate(particles, halos, **settings)
    expected = actual.copy()
    assert len(set(expected.values())) > 200
    cpu, radius = get_backend("cpu"), compute_mean_r_delta(TRAINED.delta_mass, particles.cosmology)
    grid = DensityGrid.from_snapshot(particles, cpu)  # as training sees the box
    hosts = select_hosts(halos, TRAINED.mass_definition)
    classifier = ParticleClassifier(hosts[hosts.mass >= 6e12], grid, radius, cpu)
    r_delta = ag.measure_density(particles, delta_mass=TRAINED.delta_mass)["r_delta"]
    classes = classifier.classify_particles(position, r_delta)
    assert [expected[bytes(p)] for p in position] == classes.tolist()
    for tile_size in 65, 33:  # with a margin that covers the smoothing, and with a narrower one
        actual.clear()
        ag.populate(particles, halos, tile_size=tile_size, **settings)
        assert actual == expected


def test_a_trained_model_populates_tiles_like_one_domain(simulation):
    settings = {
        "model": TRAINED,
        "luminosity_function": MODEL.luminosity_function,
        "mag_limit": -16,
    }
    untiled, tiled = (ag.populate(*simulation, tile_size=size, **settings) for size in (None, 15))
    assert tiled.attrs["settings"]["method"] == "classes"
    for name in "mag_r", "r_delta", "halo_distance":
        assert stats.ks_2samp(untiled[name], tiled[name]).pvalue > 1e-3
    cells = [np.bincount(find_cells(catalog["position"], 45, 3)) for catalog in (untiled, tiled)]
    assert stats.chi2_contingency(cells).pvalue > 1e-3


def test_the_order_of_the_particles_does_not_matter(simulation):
    particles = replace(simulation[0], id=2**40 + np.arange(len(simulation[0])))
    order = np.random.default_rng(0).permutation(len(particles))
    shuffled = {name: getattr(particles, name)[order] for name in ("position", "velocity", "id")}
    assert_same_catalogs(
        ag.populate(replace(particles, **shuffled), simulation[1], tile_size=23),
        ag.populate(particles, simulation[1], tile_size=23),
    )


def test_every_backend_gives_the_same_tiles(backend):
    position = draw_halo_cloud(2500, 26)
    header = {"box_size": 26, "redshift": 0.3, "cosmology": COSMOLOGY}
    particles = ag.Particles(position=position, velocity=position, particle_mass=5.6e11, **header)
    centres = {"position": position[:9], "velocity": position[:9]}
    halos = ag.Halos(id=np.arange(9), mass=np.full(9, 1e13), radius=np.full(9, 0.44), **centres)
    assert_same_catalogs(
        *(ag.populate(particles, halos, tile_size=13, backend=b) for b in (backend, "cpu"))
    )


def test_nearly_every_particle_can_get_a_galaxy(simulation):
    particles = replace(simulation[0], position=simulation[0].position[::16], velocity=None)
    particles = replace(particles, particle_mass=16 * particles.particle_mass)
    table = ag.TabulatedLuminosityFunction([-22, -19], [0.995 * len(particles) / 3 / 45**3] * 2)
    catalog = ag.populate(particles, NO_HALOS, luminosity_function=table, tile_size=15)
    assert len(set(catalog["particle_id"])) == len(catalog) == round(0.995 * len(particles))
    assert catalog.attrs["diagnostics"]["moved_to_another_density"] > 0.05 * len(catalog)


def test_galaxies_rarer_than_one_to_a_tile_are_distributed_multinomially():
    expected = np.random.default_rng(0).uniform(0.01, 0.3, 40)
    counts = np.array(
        [draw_tile_galaxy_counts(6, expected, np.full(40, 100), seed) for seed in range(3000)]
    )
    assert (counts.sum(axis=1) == 6).all()
    fractions = expected / expected.sum()
    assert stats.chisquare(counts.sum(axis=0), 18_000 * fractions).pvalue > 1e-3
    assert counts.var(axis=0).sum() == pytest.approx(6 * (1 - (fractions**2).sum()), rel=0.05)
    assert sum(draw_tile_galaxy_counts(2**33, np.ones(3), np.full(3, 2**32), 0)) == 2**33


@given(seed=st.integers(0, 1000), occupancy=st.floats(0.01, 0.99))
def test_no_bin_gets_more_galaxies_than_particles(seed, occupancy):
    rng = np.random.default_rng(seed)
    key_counts = rng.integers(0, 50, 600) * (rng.random(600) < 0.5)
    counts = rng.random((6, 600)) ** 8
    counts *= occupancy * key_counts.sum() / counts.sum()
    fitted = fit_to_key_counts(counts, key_counts, MODEL.environment)
    assert_allclose(fitted.counts.sum(axis=1), counts.sum(axis=1))
    assert (fitted.counts.sum(axis=0) <= key_counts + 1e-9).all()
    assert fitted.moved >= counts[:, key_counts == 0].sum() - 1e-9
    assert (
        fitted.counts[0] >= np.minimum(counts[0], key_counts) - 1e-9
    ).all()  # the brightest stay


def test_key_counts_are_a_histogram_with_open_outer_bins():
    keys = np.float32(np.random.default_rng(0).lognormal(0, 2.5, 5000))
    edges = MODEL.environment.key_edges
    assert_array_equal(count_keys(keys, edges), np.histogram(keys, [*edges[:-1], np.inf])[0])
