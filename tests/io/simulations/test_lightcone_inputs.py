import gzip
import pickle
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pyarrow as pa
import pytest
from astropy.table import Table
from pyarrow import parquet

from addgals_gpu.errors import InputError
from addgals_gpu.io.simulations.lightcones import is_lightcone, open_halo_lightcone, open_lightcone
from addgals_gpu.sky import coverage
from addgals_gpu.sky.footprints import FULL_SKY, SkyRange
from tests.support.cones import COSMOLOGY, DEPTH, draw_lightcone, write_gadget_lightcone
from tests.support.files import write_snapshot

POSITION, VELOCITY, MASS = draw_lightcone(34_000)
IDS = 2**60 + np.arange(len(POSITION))
OCTANT = SkyRange((0, 90), (0, 90))
HINT_VALUES = {"particle_mass": MASS, "cosmology": "Om0=0.3, h=0.68"}
COLUMNS = dict(
    zip(["ID", "X", "Y", "Z", "VX", "VY", "VZ"], [IDS, *POSITION.T, *VELOCITY.T], strict=True)
)
VECTORS = {"id": IDS, "position": POSITION, "velocity": VELOCITY}


def write_table(path, columns):
    if path.suffix == ".fits":
        Table(columns).write(path)
    elif path.suffix == ".hdf5":
        Table(columns).write(path, path="data")
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.update(columns)
    elif path.suffix == ".parquet":
        lists = {name: v if v.ndim == 1 else v.tolist() for name, v in columns.items()}
        parquet.write_table(pa.table(lists), path, row_group_size=7000)
    else:
        separator = ";" if path.suffix == ".csv" else " "
        rows = zip(*(map(repr, values.tolist()) for values in columns.values()), strict=True)
        text = "\r\n".join(
            ["Run 7", "", separator.join(columns), *map(separator.join, rows), ""]
        ).encode()
        path.write_bytes(gzip.compress(text, 1) if path.suffix == ".gz" else text)
    return path


def open_positions(tmp_path, position, mass, **options):
    path = write_table(tmp_path / "cone.h5", {"position": position})
    return open_lightcone(path, **HINT_VALUES | {"particle_mass": mass} | options)


@pytest.mark.parametrize(
    ("suffix", "columns"),
    [(suffix, COLUMNS) for suffix in (".csv", ".gz", ".fits", ".parquet", ".h5", ".hdf5")]
    + [(suffix, VECTORS) for suffix in (".fits", ".parquet", ".h5")],
)
def test_reads_lightcone_in_every_table_format(tmp_path, suffix, columns):
    lightcone = pickle.loads(
        pickle.dumps(open_lightcone(write_table(tmp_path / f"a{suffix}", columns), **HINT_VALUES))
    )
    assert (len(lightcone), lightcone.cosmology, lightcone.region.footprint) == (
        len(IDS),
        COSMOLOGY,
        OCTANT,
    )
    assert (lightcone.region.near, lightcone.region.far) == pytest.approx((0, DEPTH), rel=1e-7)
    chunks = list(lightcone.chunks(15_000))
    assert [len(chunk.id) for chunk in chunks] == [15_000, 15_000, 4000]
    for actual, expected in zip(zip(*chunks, strict=True), (POSITION, VELOCITY, IDS), strict=True):
        np.testing.assert_array_equal(np.concatenate(actual), expected)
    for start, stop in (32_760, 32_790), (33_000, 40_000), (5, 5):
        chunk = lightcone.read(start, stop, velocities=False)
        np.testing.assert_array_equal(chunk.position, POSITION[start:stop])
        assert chunk.velocity is None


def test_row_index_may_exceed_32_bits(tmp_path):
    lightcone = open_positions(tmp_path, POSITION, MASS)
    ((table, count),) = lightcone.shards
    extended = replace(lightcone, count=2**32 + count, shards=((table, 2**32), (table, count)))
    chunk = extended.read(2**32 + 5, 2**32 + 8)
    assert (len(extended), chunk.id.tolist()) == (2**32 + count, [2**32 + 5, 2**32 + 6, 2**32 + 7])
    np.testing.assert_array_equal(chunk.position, POSITION[5:8])
    with pytest.raises(InputError, match="lost rows"):
        extended.read(0, 2 * count)


def test_converts_or_rejects_lightcone_units(tmp_path):
    path = write_table(tmp_path / "a.h5", {"pos": POSITION * 1000})
    with pytest.raises(InputError, match=r"mean density|must lie between"):
        open_lightcone(path, **HINT_VALUES)
    with h5py.File(path, "a") as file:
        file["pos"].attrs["unit"] = "h^-1 kpc"
    np.testing.assert_allclose(
        open_lightcone(path, **HINT_VALUES).read(0, 9).position, POSITION[:9], rtol=1e-6
    )
    (path := tmp_path / "a.txt").write_text("x[pMpc] y[pMpc] z[pMpc]\n1 2 3\n")
    with pytest.raises(InputError, match=r"a\.txt: column x: the unit pMpc is not one like Mpc/h"):
        open_lightcone(path, **HINT_VALUES)


@pytest.mark.parametrize(
    ("ra", "dec", "near"),
    [((-20, 35), (-40, -12.5), 0), ((0, 360), (-90, 90), 0), ((0, 360), (30, 90), 90)],
)
def test_measures_the_covered_region(tmp_path, ra, dec, near):
    position, _, mass = draw_lightcone(ra=ra, dec=dec, near=near)
    region = open_positions(tmp_path, position, mass).region
    assert region.footprint == SkyRange(ra, dec)
    assert (region.near, region.far) == pytest.approx((near, DEPTH), rel=5e-3)


def test_position_sample_remains_uniform(monkeypatch):
    monkeypatch.setattr(coverage, "_MAX_SAMPLE_SIZE", 1000)
    sample = coverage.PositionSample()
    for chunk in np.array_split(POSITION, 37):
        sample.add_positions(chunk)
    assert sample.stride == 64
    rows = np.flatnonzero(
        np.isin(POSITION[:, 0] + 1j * POSITION[:, 1], sample.position @ [1, 1j, 0])
    )
    assert len(sample.position) == len(POSITION[::64]) == pytest.approx(len(rows), rel=0.02)
    for values in rows / len(POSITION), rows % 64 / 64, rows % 2 / 2:  # a lattice needs every phase
        counts = np.histogram(values, 2, (0, 1))[0]
        assert counts[0] == pytest.approx(counts[1], rel=0.25)
    assert np.linalg.norm(sample.nearest, axis=1).max() == np.sort(DISTANCE)[999]


DISTANCE = np.linalg.norm(POSITION, axis=1)


@pytest.mark.parametrize(
    ("position", "options", "message"),
    [
        (POSITION, {"particle_mass": None}, "--particle-mass"),
        (POSITION, {"cosmology": None}, "--cosmology"),
        (POSITION, {"cosmology": "Om0=0.3,h=68"}, "cannot be 68"),
        (POSITION, {"cosmology": "Om0=0.3"}, "must be like"),
        (POSITION, {"input_footprint": "full"}, "do not fill"),
        (POSITION, {"input_footprint": "ra=0:94,dec=0:90"}, "do not fill"),
        (POSITION, {"input_footprint": "dec=-90:0"}, "no particles in"),
        (POSITION, {"input_redshifts": "0:0.052"}, "empty between.*--input-redshifts"),
        (POSITION[:500], {}, "too few.*--input-footprint"),
        (POSITION[:0], {}, "no particles"),
        (POSITION[POSITION.sum(axis=1) > 1.38 * DISTANCE], {}, "--input-footprint"),
        (POSITION[abs(DISTANCE - 100) > 5], {}, "empty between 9"),
        (POSITION / 0.68, {}, "mean density"),
        (np.random.default_rng(0).uniform(0, 100, (30_000, 3)), {}, "where the observer must be"),
        (np.where(np.arange(len(IDS))[:, None] == 7, np.nan, POSITION), {}, "NaN.*row 7"),
    ],
)
def test_error_names_the_missing_or_invalid_value(tmp_path, position, options, message):
    with pytest.raises(InputError, match=message):
        open_positions(tmp_path, position, MASS, **options)


def test_options_select_a_subregion(tmp_path):
    options = {"input_footprint": "ra=10:80,dec=5:60", "input_redshifts": (0.01, 0.04)}
    lightcone = open_positions(tmp_path, POSITION, MASS, **options)
    attrs = lightcone.region.to_attrs(COSMOLOGY)
    assert (attrs["footprint"], attrs["redshift_range"]) == ("ra=10:80,dec=5:60", [0.01, 0.04])
    assert not lightcone.has_velocities


def test_reads_gadget_lightcone_and_rejects_damage(tmp_path):
    directory = tmp_path / "lightcone_00"
    order = write_gadget_lightcone(directory, POSITION, VELOCITY, MASS, length_unit=1e-3)
    for path in (
        directory,
        directory / "conedir_0001",
        directory / "conedir_0002/conesnap_0002.1.hdf5",
    ):
        assert is_lightcone(path)
        lightcone = open_lightcone(path)
        assert (len(lightcone.files), lightcone.region.footprint) == (6, OCTANT)
    assert lightcone.particle_mass == pytest.approx(MASS)
    position, velocity, ids = lightcone.read(100, 30_000)
    np.testing.assert_allclose(position, POSITION[order[100:30_000]], rtol=1e-6)
    np.testing.assert_array_equal(velocity, VELOCITY[order[100:30_000]])
    np.testing.assert_array_equal(ids, IDS[order[100:30_000]])
    write_snapshot(tmp_path / "snapshot")
    assert not any(map(is_lightcone, [tmp_path / "snapshot", *(tmp_path / "snapshot").iterdir()]))

    with h5py.File(directory / "conedir_0002/conesnap_0002.1.hdf5", "a") as file:
        file["PartType1/Coordinates"][...] += 9000
    with pytest.raises(InputError, match="do not match Ascale"):
        open_lightcone(directory)
    (directory / "conedir_0001/conesnap_0001.1.hdf5").unlink()
    with pytest.raises(InputError, match=r"conesnap_0001\.1\.hdf5 is missing"):
        open_lightcone(directory)
    shutil.rmtree(directory / "conedir_0001")
    with pytest.raises(InputError, match="conesnap_0001 is missing"):
        open_lightcone(directory)


def test_gadget_lightcone_without_masses_requires_the_option(tmp_path):
    position, velocity, mass = draw_lightcone(ra=(0, 360), dec=(-90, 90))
    write_gadget_lightcone(tmp_path, position, velocity, None, dumps=1)
    with pytest.raises(InputError, match="--particle-mass"):
        open_lightcone(tmp_path)
    assert open_lightcone(tmp_path, particle_mass=mass).region.footprint == FULL_SKY


def test_reads_real_gadget_lightcone(real_data):
    lightcone = open_lightcone(real_data / "nbody/low/lightcone")
    assert (len(lightcone), lightcone.region.footprint, lightcone.region.near) == (
        216_495,
        OCTANT,
        0,
    )
    assert lightcone.particle_mass == pytest.approx(7.94e10, rel=1e-3)
    assert lightcone.region.to_attrs(lightcone.cosmology)["redshift_range"][1] == pytest.approx(
        0.025, rel=1e-3
    )


HALOS = {name: values[:3000] for name, values in COLUMNS.items()}
MASSES = np.geomspace(1e12, 1e15, 3000)
IS_OUTSIDE_GAP = abs(np.linalg.norm(POSITION[:3000], axis=1) - 100) > 20


@pytest.fixture(scope="module")
def particles(tmp_path_factory):
    return open_positions(tmp_path_factory.mktemp("cone"), POSITION, MASS)


@pytest.mark.parametrize("suffix", [".csv", ".fits", ".parquet", ".h5"])
def test_reads_halo_lightcone_in_every_table_format(tmp_path, particles, suffix):
    parents = np.where(np.arange(3000) % 3, -1, 5)
    path = write_table(
        tmp_path / f"a{suffix}",
        HALOS | {"M200b": MASSES, "M500c": MASSES / 2, "R200b": MASSES**0.2, "PID": parents},
    )
    lightcone = open_halo_lightcone(path, particles)
    assert (len(lightcone), lightcone.mass_definition) == (3000, "200m")
    assert [len(halos) for halos in lightcone.chunks(2000)] == [2000, 1000]
    halos = lightcone.read(min_mass=MASSES[1000])
    assert halos.radius is halos.box_size is halos.redshift is None
    np.testing.assert_array_equal(halos.id, IDS[1000:3000])
    np.testing.assert_array_equal(halos.velocity, VELOCITY[1000:3000])
    np.testing.assert_array_equal(halos.is_host, parents[1000:] < 0)
    assert not len(lightcone.read(min_mass=1e20))
    other = open_halo_lightcone(path, particles, mass_definition="M500c").read()
    np.testing.assert_array_equal(other.mass, MASSES / 2)


def test_reads_halo_lightcone_in_rockstar_format(tmp_path, particles):
    header = "ID DescID Mvir Rvir X Y Z VX VY VZ Extra PID\nOm = 0.3; h = 0.68\nBox size: 50 Mpc/h"
    ones = np.ones(3000)
    table = np.column_stack(
        [np.arange(3000), -ones, MASSES, 500 * ones, POSITION[:3000], VELOCITY[:3000], -ones]
    )
    np.savetxt(tmp_path / "a.list", table, "%.9g", header=header)
    halos = open_halo_lightcone(tmp_path / "a.list", particles).read()
    np.testing.assert_array_equal(halos.position, POSITION[:3000])  # not wrapped into the box
    assert (halos.radius == 0.5).all()
    assert halos.is_host.all()
    np.savetxt(tmp_path / "a.list", table, "%.9g", header=header.replace("0.3;", "0.25;"))
    with pytest.raises(InputError, match=r"Omega_m 0\.25"):
        open_halo_lightcone(tmp_path / "a.list", particles)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (HALOS, "no mass column"),
        (HALOS | {"mass": MASSES}, "--mass-definition"),
        (HALOS | {"mvir": np.log10(MASSES)}, "must be in Msun/h"),
        (HALOS | {"mvir": MASSES, "ID": MASSES}, "must contain integers"),
        (HALOS | {"mvir": MASSES, "Z": -HALOS["Z"]}, "none of the 3,000 halos"),
        (HALOS | {"mvir": MASSES, "X": HALOS["X"] / 30}, "no halos around"),
        (HALOS | {"mvir": MASSES} | {k: HALOS[k] / 2 for k in "XYZ"}, "halos end at 7"),
        (HALOS | {"mvir": MASSES} | {k: 3 * HALOS[k] % 64 for k in "XYZ"}, "fill a periodic box"),
        (
            {k: v[IS_OUTSIDE_GAP] for k, v in (HALOS | {"mvir": MASSES}).items()},
            "is a shell missing",
        ),
        ({"position": POSITION[:3000], "mvir": MASSES}, "vx, vy, vz"),
    ],
)
def test_rejects_invalid_halo_lightcone(tmp_path, particles, columns, message):
    with pytest.raises(InputError, match=f"a.h5.*{message}"):
        open_halo_lightcone(write_table(tmp_path / "a.h5", columns), particles).read()
