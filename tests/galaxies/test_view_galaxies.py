"""A lightcone from snapshots that is never written, against brute force and a particle file."""

import itertools
from collections import Counter
from dataclasses import replace

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.spatial import KDTree

pytest.importorskip("astropy")  # which bench/gpu_check.py does not require

import addgals_gpu as ag
from addgals_gpu.backend import CPU_BACKEND, get_backend, to_host
from addgals_gpu.demo.files import write_halo_list, write_snapshot
from addgals_gpu.galaxies import view, view_keys
from addgals_gpu.galaxies.placement import compute_classes
from addgals_gpu.galaxies.populate import plan_lightcone
from addgals_gpu.galaxies.view_placement import shuffle_ties
from addgals_gpu.model.centrals import R_DELTA_EDGES
from addgals_gpu.model.particle_classes import (
    DensityGrid,
    ParticleClassifier,
    compute_mean_r_delta,
)
from addgals_gpu.pipeline.lightcone import LightconeSpec
from addgals_gpu.pipeline.populate import create_populate_config
from addgals_gpu.pipeline.view import open_view
from addgals_gpu.random import RandomStream
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.sky.footprints import Mask
from addgals_gpu.sky.regions import Region
from addgals_gpu.tiling.resources import MemoryBudget, RunOptions
from tests.emulation.machine import MACHINE
from tests.support.galaxies import MODEL, assert_same_catalogs
from tests.support.models import add_classes

COUNT, REDSHIFTS, OBSERVER = 12_000, (0.0, 0.03), (3.0, 31.0, -20.5)
WIDE = {"footprint": ag.parse_footprint("ra=300:60,dec=-50:70"), "mag_limit": -17.5}
Z_MAX = 0.034


@pytest.fixture(scope="module")
def snapshots(simulation):
    """Two subsamples of one run, whose R_delta differ, as two epochs."""
    particles, halos = simulation
    order, pairs = np.random.default_rng(0).permutation(len(particles)), []
    for rows, redshift in zip([order[:COUNT], order[-COUNT:]], REDSHIFTS, strict=True):
        sample = {"position": particles.position[rows], "velocity": particles.velocity[rows]}
        mass = particles.particle_mass * len(particles) / COUNT
        snapshot = replace(particles, **sample, id=None, particle_mass=mass, redshift=redshift)
        pairs.append((snapshot, replace(halos, redshift=redshift)))
    return pairs


def write_spec(directory, snapshots, **options):
    for index, (particles, halos) in enumerate(snapshots):
        write_snapshot(particles, directory / f"snap_{index}.hdf5")
        write_halo_list(halos, directory / f"halos_{index}.list")
    paths = sorted(directory.glob("snap*")), sorted(directory.glob("halos*"))
    return LightconeSpec(*paths, OBSERVER, **{"rotations": "never"} | options)


@pytest.fixture(scope="module")
def spec(snapshots, tmp_path_factory):
    return write_spec(tmp_path_factory.mktemp("view"), snapshots)


def populate(spec, z_range=(0, Z_MAX), options=None, **values):
    config = create_populate_config(**WIDE | {"min_halo_mass": 2e12} | values)
    reader, halos = open_view(spec, z_range, config)
    region = Region(config.footprint, reader.region.near, reader.region.far)
    plan = plan_lightcone([(reader, halos, region)], config)
    return plan.collect_catalog(options or RunOptions(backend="cpu"))


def build_file(spec, name, z_max, footprint=WIDE["footprint"]):
    arguments = spec._asdict() | {"footprint": footprint, "z_max": z_max}
    return ag.build_lightcone(output=spec.snapshots[0].with_name(name), **arguments)


@pytest.fixture(scope="module")
def galaxies(spec):
    return populate(spec)


@pytest.fixture(scope="module")
def lightcone(spec):
    return build_file(spec, "cone.h5", Z_MAX)


@pytest.fixture(scope="module")
def reference(lightcone):
    options = {"mag_limit": -17.5, "min_halo_mass": 2e12, "backend": "cpu"}
    return ag.populate_lightcone(lightcone, **options)


def assert_periodic_r_delta(galaxies, snapshots, join=np.inf):
    k, box = galaxies.attrs["settings"]["k"][0], snapshots[0][0].box_size
    distance = np.linalg.norm(galaxies["position"], axis=1)
    for (particles, _), is_far in zip(snapshots, (False, True), strict=False):
        tree = KDTree(particles.position, boxsize=box)
        for is_central in True, False:
            rows = (galaxies["central"] == is_central) & ((distance >= join) == is_far)
            rows &= np.abs(distance - join) > 0.5 * is_central  # halos are assigned by crossing
            points = (galaxies["position"][rows] + np.array(OBSERVER)) % box
            expected = tree.query(points, [k + (not is_central)])[0][:, 0]
            assert is_central or len(expected) > 10
            assert_allclose(galaxies["r_delta"][rows], expected, atol=3e-5)


def test_r_delta_is_that_of_the_particles_own_periodic_snapshot(galaxies, lightcone, snapshots):
    assert_periodic_r_delta(galaxies, snapshots, *lightcone.shell_edges)


def test_rows_are_those_of_the_particle_file(galaxies, lightcone):
    assert_rows_of_file(galaxies, lightcone)


def assert_rows_of_file(galaxies, lightcone):
    particles, others = lightcone.read(0, len(lightcone)), ~galaxies["central"]
    ids, order = galaxies["particle_id"][others], np.argsort(particles.id)
    rows = order[np.searchsorted(particles.id[order], ids)]
    assert len(np.unique(ids)) == len(ids)
    assert_array_equal(particles.id[rows], ids)
    assert_array_equal(particles.position[rows], galaxies["position"][others])
    assert_array_equal(particles.velocity[rows], galaxies["velocity"][others])
    assert lightcone.region.contains(galaxies["position"]).all()

    halos = ag.open_halo_lightcone(lightcone.files[0], lightcone).read()
    points, expected = galaxies["position"][others], np.full(len(ids), -1)
    depth = np.ones(len(ids))
    for row, members in enumerate(KDTree(points).query_ball_point(halos.position, halos.radius)):
        ratio = np.linalg.norm(points[members] - halos.position[row], axis=1) / halos.radius[row]
        deeper = np.array(members, int)[ratio < depth[members]]
        expected[deeper], depth[members] = halos.id[row], np.minimum(ratio, depth[members])
    assert_array_equal(galaxies["halo_id"][others], expected)


def assert_r_delta_of_snapshot_rows(galaxies, particles):
    others, k = ~galaxies["central"], galaxies.attrs["settings"]["k"][0]
    points = particles.position[galaxies["particle_id"][others] % len(particles)]
    expected = KDTree(particles.position, boxsize=particles.box_size).query(points, [k + 1])[0]
    assert len(points) > 30
    assert_allclose(galaxies["r_delta"][others], expected[:, 0], atol=3e-5)


def test_rotated_view_has_the_rows_of_its_file_and_the_r_delta_of_its_snapshots(spec, snapshots):
    """The lightcone has a join and two seams, and the box has several tiles."""
    spec = spec._replace(rotations="auto", seed=2)
    sky = ag.parse_footprint("ra=0:25,dec=0:25")
    galaxies = populate(spec, footprint=sky, tile_size=40)
    lightcone = build_file(spec, "rotated.h5", Z_MAX, sky)
    assert galaxies.attrs["settings"]["rotation_seeds"] == [2]
    assert_rows_of_file(galaxies, lightcone)
    distance, (join,) = np.linalg.norm(galaxies["position"], axis=1), lightcone.shell_edges
    for (particles, _), rows in zip(snapshots, (distance < join, distance >= join), strict=True):
        assert_r_delta_of_snapshot_rows(galaxies[rows], particles)
    reference = ag.populate_lightcone(lightcone, mag_limit=-17.5, min_halo_mass=2e12, backend="cpu")
    for name in "position", "velocity", "mag_r", "halo_id":
        assert_array_equal(*(c[name][c["central"]] for c in (galaxies, reference)))
    edges = np.union1d(np.arange(10, 101, 10), [44.5, 45, 45.5, 89.5, 90.5])
    assert_same_distribution(distance, np.linalg.norm(reference["position"], axis=1), edges)


def test_r_delta_is_exact_at_a_seam_if_only_part_of_the_box_is_loaded(snapshots, tmp_path):
    (particles, halos), box = snapshots[0], 135.0
    position = np.random.default_rng(3).random((100_000, 3), np.float32) * 134.9999
    mass = particles.cosmology.mean_density * box**3 / len(position)
    particles = replace(
        particles, position=position, velocity=position, box_size=box, particle_mass=mass
    )
    pairs = [(particles, replace(halos[:1], box_size=box))]
    spec, sky = write_spec(tmp_path, pairs, buffer=0, rotations="always"), "ra=0:15,dec=0:15"
    options = {"footprint": ag.parse_footprint(sky), "model": replace(MODEL, delta_mass=3e14)}
    galaxies = populate(spec, (0.044, 0.047), **options, max_fraction=1, mag_limit=-14)
    assert 0.2 < np.mean(np.linalg.norm(galaxies["position"], axis=1) < box) < 0.8
    assert_r_delta_of_snapshot_rows(galaxies, particles)


def test_centrals_equal_those_from_the_particle_file(galaxies, reference):
    assert galaxies["central"].sum() > 500
    for name in "position", "velocity", "mag_r", "halo_id", "halo_mass", "redshift_obs":
        assert_array_equal(*(c[name][c["central"]] for c in (galaxies, reference)))


def assert_same_distribution(actual, expected, edges):
    actual, expected = (np.histogram(values, edges)[0] for values in (actual, expected))
    chi2 = np.sum((actual - expected) ** 2 / np.maximum(actual + expected, 1))
    assert stats.chi2.sf(chi2, len(actual)) > 1e-3


def test_magnitudes_and_densities_equal_those_from_the_particle_file(galaxies, reference):
    assert abs(len(galaxies) - len(reference)) < 4 * np.sqrt(2 * len(reference))
    assert_same_distribution(galaxies["mag_r"], reference["mag_r"], np.arange(-22, -17.4, 0.25))
    assert_same_distribution(galaxies["r_delta"], reference["r_delta"], np.arange(0, 7, 0.5))


def test_positions_and_clustering_equal_those_from_the_particle_file(spec, lightcone):
    """The radial bins are finest at the join between the snapshots.

    The model has classes, within which the file's particles are equally likely. By R_delta alone,
    a particle of the file is less likely the more of its copies lie in its slice.
    """
    options = {"model": add_classes(), "mag_limit": -17.5, "min_halo_mass": 6e12}
    pair = populate(spec, **options), ag.populate_lightcone(lightcone, **options, backend="cpu")
    near_join = lightcone.shell_edges[0] + np.array([-1.5, -0.5, 0, 0.5, 1.5])
    distances = (np.linalg.norm(catalog["position"], axis=1) for catalog in pair)
    assert_same_distribution(*distances, np.union1d(np.arange(10, 101, 5), near_join))
    assert_same_distribution(*((c["ra"] + 60) % 360 for c in pair), np.arange(0, 121, 10))
    trees = [KDTree(catalog["position"]) for catalog in pair]
    actual, expected = (np.diff(t.count_neighbors(t, [0, 0.5, 1.5, 4])) for t in trees)
    assert_allclose(actual, expected, rtol=0.06)


@pytest.mark.parametrize("tile_size", [None, 56], ids=["copies together", "copies apart"])
def test_copies_choose_their_particles_independently(snapshots, tmp_path, tile_size):
    """Two copies of a particle both have a galaxy as often as any two of the same R_delta bin."""
    spec, sky = write_spec(tmp_path, snapshots[:1]), ag.parse_footprint("full")
    galaxies = populate(spec, (0.012, 0.0205), footprint=sky, tile_size=tile_size, model=MODEL)
    position, k = snapshots[0][0].position, galaxies.attrs["settings"]["k"][0]
    bins = np.digitize(
        KDTree(position, boxsize=45).query(position, [k + 1])[0][:, 0], R_DELTA_EDGES
    )
    shifts = 45 * np.array(list(itertools.product(range(-3, 4), repeat=3))) - OBSERVER
    distance = np.linalg.norm(position[:, None] + shifts, axis=2)
    copies = (np.digitize(distance, galaxies.attrs["distance_range"]) == 1).sum(axis=1)
    counts = np.bincount(galaxies["particle_id"][~galaxies["central"]] % COUNT, minlength=COUNT)
    bin_counts, bin_copies = np.bincount(bins, counts), np.bincount(bins, copies)
    probability = bin_counts * (bin_counts - 1) / np.maximum(bin_copies * (bin_copies - 1), 1)
    expected = (probability[bins] * copies * (copies - 1)).sum()
    assert (counts * (counts - 1)).sum() == pytest.approx(expected, rel=0.05)


def test_classes_are_those_of_the_periodic_box(simulation, tmp_path, monkeypatch):
    """Most of this box is not loaded, since the lightcone is short."""
    particles, halos = simulation
    scale, calls, classify = 3.0, [], view_keys.classify_surroundings
    rows = np.arange(0, len(particles), 2)
    particles = replace(
        particles,
        position=scale * particles.position[rows],
        velocity=particles.velocity[rows],
        id=None,
        box_size=scale * particles.box_size,
        particle_mass=2 * scale**3 * particles.particle_mass,
    )
    halos = replace(halos, position=scale * halos.position, box_size=particles.box_size)
    spec = write_spec(tmp_path, [(particles, halos)])

    def record_position(domain, search, position, hosts):
        calls.extend([search.tiles.read_counts()[0].sum(), position])
        return classify(domain, search, position, hosts)

    def record_classes(read_column, r_delta, backend):
        calls.extend([r_delta, compute_classes(read_column, r_delta, backend)])
        return calls[-1]

    monkeypatch.setattr(view_keys, "classify_surroundings", record_position)
    monkeypatch.setattr(view_keys, "compute_classes", record_classes)
    galaxies = populate(spec, (0, 0.012), model=add_classes(), min_halo_mass=6e12, mag_limit=-19)
    assert_periodic_r_delta(galaxies, [(particles, halos)])
    loaded_count, position, r_delta, actual = calls
    assert len(position) < 0.1 * len(particles) < loaded_count < 0.6 * len(particles)
    hosts = ag.read_halos(spec.halos[0], particles=particles)
    classifier = ParticleClassifier(
        replace(hosts[hosts.mass >= 6e12], box_size=particles.box_size),
        DensityGrid.from_snapshot(particles, CPU_BACKEND),
        compute_mean_r_delta(MODEL.delta_mass, particles.cosmology),
        CPU_BACKEND,
    )
    assert_array_equal(actual, classifier.classify_particles(position, r_delta))


def test_r_delta_is_exact_in_a_void_wider_than_the_loaded_margin(snapshots, tmp_path):
    (particles, halos), rng, box = snapshots[0], np.random.default_rng(2), 135.0
    offsets = rng.uniform(-box / 2, box / 2, (60_000, 3))
    radius = np.linalg.norm(offsets, axis=1)
    offsets = np.vstack([offsets[radius > 45], rng.uniform(-4, 4, (20, 3))])
    particles = replace(
        particles,
        position=np.float32(offsets + OBSERVER),
        velocity=np.zeros_like(offsets),
        box_size=box,
        particle_mass=particles.cosmology.mean_density * box**3 / len(offsets),
    )
    pairs = [(replace(particles), replace(halos[:1], box_size=box))]
    spec, sky = write_spec(tmp_path, pairs, buffer=0), ag.parse_footprint("full")
    config = {"footprint": sky, "max_fraction": 1, "mag_limit": -14}
    galaxies = populate(spec, (0, 0.003), model=replace(MODEL, delta_mass=1e14), **config)
    assert galaxies["r_delta"].min() > 35
    assert_periodic_r_delta(galaxies, pairs)


def test_snapshot_beyond_the_last_slice_supplies_the_centrals_that_cross_the_join(
    snapshots, lightcone, tmp_path
):
    """The snapshots have float64 positions and no velocities, and the footprint is a mask."""
    pairs, (join,) = [], lightcone.shell_edges
    for particles, halos in snapshots:
        particles = replace(particles, position=np.float64(particles.position))
        pairs.append((particles, replace(halos, velocity=0 * halos.velocity + [2900, 0, 0])))
    spec = write_spec(tmp_path, pairs)
    for path in spec.snapshots:
        with h5py.File(path, "r+") as file:
            del file["PartType1/Velocities"]
    z_max = float(get_distance_table(lightcone.cosmology).compute_redshift(join - 0.01))
    mask = Mask.from_pixels(1, range(11))
    galaxies = populate(spec, (0.013, z_max), footprint=mask, min_halo_mass=1e11)
    assert "velocity" not in galaxies
    assert mask.contains(galaxies["position"]).all()
    _, halos = open_view(spec, (0.013, z_max), create_populate_config(footprint=mask))
    centrals = galaxies["central"] & np.isin(galaxies["halo_id"], halos.id[halos.shell_index == 1])
    assert centrals.any()
    tree = KDTree(pairs[1][0].position, boxsize=45)
    k = galaxies.attrs["settings"]["k"][0]
    expected = tree.query((galaxies["position"][centrals] + np.array(OBSERVER)) % 45, [k])[0]
    assert_allclose(galaxies["r_delta"][centrals], expected[:, 0], atol=3e-5)


SMALL = {"z_range": (0.012, 0.018), "footprint": ag.parse_footprint("ra=0:40,dec=0:40")}
# With the paper's method, many galaxies overflow their key bin.
DEEP = SMALL | {"tile_size": 40, "mag_limit": -14, "model": MODEL}


@pytest.fixture(scope="module")
def deep_galaxies(spec):
    return populate(spec, **DEEP)


def test_overflow_galaxies_take_distinct_particles_at_the_luminosity_functions_density(
    deep_galaxies, snapshots, lightcone
):
    ids = deep_galaxies["particle_id"][~deep_galaxies["central"]]
    assert deep_galaxies.attrs["diagnostics"]["moved_to_another_density"] > 0.02 * len(ids)
    assert len(np.unique(ids)) == len(ids)
    assert_periodic_r_delta(deep_galaxies, snapshots, *lightcone.shell_edges)
    z_min, z_max = SMALL["z_range"]
    options = {"footprint": SMALL["footprint"], "mag_limit": -14, "min_halo_mass": 2e12}
    expected = len(
        ag.populate_lightcone(lightcone, z_min=z_min, z_max=z_max, model=MODEL, **options)
    )
    assert abs(len(deep_galaxies) - expected) < 4 * np.sqrt(expected)


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("emulated-ascending", marks=pytest.mark.emulated),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ],
    indirect=True,
)
@pytest.mark.parametrize(
    ("model", "rotations"), [(MODEL, "never"), (add_classes(), "always")], ids=["paper", "classes"]
)
def test_gpus_do_not_change_the_catalogue(spec, backend, model, rotations):
    """The emulator has two GPUs, and the lightcone two snapshots and several groups of copies."""
    MACHINE.reset(gpus=2)
    spec = spec._replace(rotations=rotations)
    values = SMALL | {"footprint": ag.parse_footprint("ra=0:12,dec=0:12"), "mag_limit": -14}
    values |= {"model": model, "min_halo_mass": 6e12, "tile_size": 50}
    actual = populate(spec, options=RunOptions(backend=backend), **values)
    assert_same_catalogs(actual, populate(spec, **values))


def test_workers_do_not_change_the_catalogue(spec, deep_galaxies):
    options = RunOptions(workers=2, backend="cpu")
    assert_same_catalogs(populate(spec, options=options, **DEEP), deep_galaxies)


def test_resumed_run_measures_and_places_nothing_twice(spec, deep_galaxies, tmp_path, monkeypatch):
    options, calls = RunOptions(workers=1, scratch=tmp_path, backend="cpu"), Counter()

    def count_calls(module, name, failing_call=None):
        function = getattr(module, name)

        def call(*args):
            calls[name] += 1
            if calls[name] == failing_call:
                raise KeyboardInterrupt
            return function(*args)

        monkeypatch.setattr(module, name, call)

    monkeypatch.setattr(MemoryBudget, "get_record_limits", lambda *_: (0, 0))  # all are written
    count_calls(view_keys, "_measure_tile")
    count_calls(view, "populate_group", failing_call=5)
    with pytest.raises(KeyboardInterrupt):
        populate(spec, options=options, **DEEP)
    interrupted = calls.copy()
    assert_same_catalogs(populate(spec, options=options, **DEEP), deep_galaxies)
    assert calls["_measure_tile"] == interrupted["_measure_tile"] > 0
    resumed = calls.copy()
    populate(spec, **DEEP)
    assert resumed["populate_group"] == calls["populate_group"] - resumed["populate_group"] + 1


def test_view_reads_like_the_particle_file(spec, monkeypatch):
    monkeypatch.setattr("addgals_gpu.sky.view._BLOCK_SIZE", 5000)
    stored = build_file(spec, "short.h5", 0.012)
    reader, _ = open_view(spec, (0, 0.012), create_populate_config(**WIDE))
    assert (reader.region, reader.shell_edges) == (stored.region, stored.shell_edges)
    assert len(reader) == len(stored)
    for actual, expected in zip(reader.chunks(9000), stored.chunks(9000), strict=True):
        for columns in zip(actual, expected, strict=True):
            assert_array_equal(*columns)
    for bounds in (0, 0), (7, 8), (1234, len(stored) - 5), (len(stored) - 9, len(stored)):
        for columns in zip(reader.read(*bounds), stored.read(*bounds), strict=True):
            assert_array_equal(*columns)
    assert reader.read(0, 5, velocities=False).velocity is None


def test_run_without_a_particle_file_writes_only_the_catalogue(addgals, tmp_path):
    build = "z_max: 0.008, build: {snapshots: snapshot.hdf5, halos: halos.list}"
    text = f"output: out.h5\nsimulations: {{{build}}}\nsky: {{footprint: 'ra=0:40'}}\nseds: true"
    assert "galaxies" in addgals("run run.yaml --dry-run", text)
    before = set(tmp_path.iterdir())
    addgals("run run.yaml")
    assert set(tmp_path.iterdir()) - before == {tmp_path / "out.h5"}
    with h5py.File("out.h5") as file:
        assert len(file["g_r"]) > 10
    for _ in range(2):  # the second replaces a directory
        addgals("run run.yaml --overwrite", text.replace("out.h5", "sky").replace("true", "false"))
    assert len(ag.read_catalog("sky")) == len(ag.read_catalog("out.h5"))
    with pytest.raises(SystemExit, match=r"simulations\.particles is missing"):
        addgals("run run.yaml", "output: other.h5\nsimulations: {halos: halos.list}")
    with pytest.raises(SystemExit, match="needs a z_max"):
        addgals("run run.yaml --overwrite", text.replace("z_max: 0.008, ", ""))
    with pytest.raises(SystemExit, match=r"snapshot\.hdf5"):
        addgals("run run.yaml --overwrite", text.replace("out.h5", "snapshot.hdf5"))


def test_seed_of_the_rotations_defaults_to_that_of_the_galaxies(addgals):
    def run_config(seed, extra_key="", options=""):
        build = f"{{snapshots: snapshot.hdf5, halos: halos.list, rotations: Always{extra_key}}}"
        text = f"simulations: {{particles: built.h5, z_max: 0.008, build: {build}}}\n"
        text += f"output: {seed}.h5\ngalaxies: {{seed: {seed}}}\nsky: {{footprint: 'ra=0:40'}}"
        addgals(f"run run.yaml {options}", text)
        return ag.read_catalog(f"{seed}.h5").attrs["settings"]["rotation_seeds"]

    assert run_config(4) == run_config(5, ", seed: 4") == [4]
    with pytest.raises(SystemExit, match="built from other snapshots or settings"):
        run_config(6)


@pytest.mark.parametrize("size", [1, 2, 3, 5, 17, 64])
def test_ties_are_shuffled_uniformly_within_their_run(size, backend):
    backend, run_count = get_backend(backend), 4000
    values, stream = np.arange(run_count, dtype="f4").repeat(size), RandomStream(0, "test")
    arguments = backend.asarray(values), backend.asarray(np.arange(len(values)))
    offsets = to_host(shuffle_ties(*arguments, stream)).reshape(-1, size)
    offsets -= size * np.arange(run_count)[:, None]
    assert (np.sort(offsets, axis=1) == np.arange(size)).all()
    if size > 2:
        for counts in np.bincount(offsets[:, 0]), np.bincount(np.diff(offsets)[:, 0] % size)[1:]:
            assert np.ptp(counts) < 7 * np.sqrt(counts.mean())
