"""A seed gives the same catalogue in every release.

A failure here means that users can no longer reproduce their catalogues. If that is intended, say
so in the changelog and record the new values with ``python -m tests.test_seeded_results``.
"""

import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

import addgals_gpu as ag
from addgals_gpu.demo.files import write_halo_list, write_snapshot
from tests.support.halo_pairs import create_known_pair
from tests.support.paths import FORMATS

DIGESTS_PATH = FORMATS / "seeded-digests.json"
BUZZARD = "buzzard-2016"
BOX_SIZE, PARTICLE_COUNT, HALO_COUNT = 50.0, 60_000, 150
# Float32 logarithms and exponentials differ in their last bit between processors.
INEXACT_PREFIXES = "sed_coeffs", "g_r", "mag_true_", "mag_err_", "mag_des_", "flux_"


def create_simulation():
    """Return particles and halos that take only arithmetic, so that all machines agree on them."""
    rng, cosmology = np.random.default_rng(0), ag.Cosmology(Om0=0.286, h=0.7)
    header = {"box_size": BOX_SIZE, "redshift": 0.0, "cosmology": cosmology}
    particle_mass = cosmology.mean_density * BOX_SIZE**3 / PARTICLE_COUNT
    member_counts = 3000 // np.arange(1, HALO_COUNT + 1)
    centres = rng.uniform(0, BOX_SIZE, (HALO_COUNT, 3))
    position = rng.uniform(0, BOX_SIZE, (PARTICLE_COUNT, 3))
    members = centres.repeat(member_counts, axis=0)
    offsets = rng.uniform(-1, 1, members.shape) * rng.random((len(members), 1))
    position[: len(members)] = members + offsets
    particles = ag.Particles(
        position=position.astype(np.float32),
        velocity=rng.uniform(-500, 500, position.shape).astype(np.float32),
        id=np.arange(PARTICLE_COUNT),
        particle_mass=particle_mass,
        **header,
    )
    halos = ag.Halos(
        id=np.arange(HALO_COUNT),
        position=centres.astype(np.float32),
        velocity=rng.uniform(-300, 300, centres.shape).astype(np.float32),
        mass=member_counts * particle_mass,
        radius=np.round(0.085 * np.cbrt(member_counts), 2),
        is_host=np.ones(HALO_COUNT, bool),
        **header,
    )
    return particles, halos


def create_box(directory):
    return ag.populate(*create_simulation(), model=BUZZARD, seed=1, backend="cpu").columns


def create_tiled_box(directory):
    options = {"model": BUZZARD, "tile_size": 25, "backend": "cpu"}
    return ag.populate(*create_simulation(), seed=2, **options).columns


def create_trained_mock(directory):
    options = {"model": FORMATS / "model-1.h5", "extrapolate": True, "backend": "cpu"}
    return ag.populate(*create_simulation(), seed=3, **options).columns


def build_lightcone(directory, rotations="never"):
    particles, halos = create_simulation()
    write_snapshot(particles, snapshot_path := directory / "snapshot.hdf5")
    write_halo_list(halos, halo_path := directory / "halos.list")
    extent = {"z_max": 0.05, "footprint": "ra=10:40,dec=10:40", "buffer": 8, "rotations": rotations}
    return ag.build_lightcone(snapshot_path, directory / "cone.h5", halos=halo_path, **extent)


def create_default_box(directory):
    return ag.populate(*create_simulation(), seed=7, backend="cpu").columns


def create_default_lightcone(directory):
    return ag.populate_lightcone(build_lightcone(directory), seed=8, backend="cpu").columns


def create_rotated_lightcone(directory):
    return ag.populate_lightcone(build_lightcone(directory, "auto"), seed=8, backend="cpu").columns


def create_observed_lightcone(directory):
    lightcone = build_lightcone(directory)
    galaxies = ag.populate_lightcone(lightcone, model=BUZZARD, seed=4, tile_size=60, backend="cpu")
    lightcone_halos = ag.open_halo_lightcone(directory / "cone.h5", lightcone).read()
    galaxies = ag.assign_seds(galaxies, lightcone_halos, seed=5, backend="cpu")
    return ag.observe(galaxies, "des-dr2", seed=6, backend="cpu").columns


def create_corrected_halos(directory):
    correction = ag.read_correction(FORMATS / "correction-1.h5")
    halos = ag.correct_halos(correction, create_known_pair(1)[0], backend="cpu")
    return {"id": halos.id, "mass": halos.mass}


CASES = {
    function.__name__.removeprefix("create_"): function
    for function in (
        create_box,
        create_tiled_box,
        create_trained_mock,
        create_default_box,
        create_default_lightcone,
        create_rotated_lightcone,
        create_observed_lightcone,
        create_corrected_halos,
    )
}


def compute_digest(name, values):
    """Return a hash of a column, or for an inexact one a sum that depends on the order of rows."""
    if name.startswith(INEXACT_PREFIXES):
        return float((np.abs(np.float64(values)).T * np.linspace(1, 2, len(values))).sum())
    values = values.astype(np.float32) if values.dtype.kind == "f" else values
    return hashlib.sha256(values.tobytes()).hexdigest()[:16]


def compute_digests(case, directory):
    columns = CASES[case](directory)
    assert min(map(len, columns.values())) > 1000
    return {name: compute_digest(name, values) for name, values in columns.items()}


@pytest.mark.parametrize("case", CASES)
def test_seed_gives_the_recorded_columns(case, tmp_path):
    expected = json.loads(DIGESTS_PATH.read_text("utf-8"))[case]
    for name in expected:
        if name.startswith(INEXACT_PREFIXES):
            expected[name] = pytest.approx(expected[name], rel=1e-6)
    assert compute_digests(case, tmp_path) == expected


if __name__ == "__main__":
    digests = {}
    for case in CASES:
        with tempfile.TemporaryDirectory() as directory_name:
            digests[case] = compute_digests(case, Path(directory_name))
    DIGESTS_PATH.write_text(json.dumps(digests, indent=1) + "\n", "utf-8")
