"""`read_hosts` returns the hosts that `read_halos` finds, without storing the other rows."""

import gzip
import tracemalloc

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import addgals_gpu as ag
from addgals_gpu.halos.masses import compute_halo_radius
from addgals_gpu.io.simulations import halo_columns, halos, lightcones
from addgals_gpu.io.simulations.registry import read_halos_without_properties, read_hosts
from addgals_gpu.io.tables import text_rows

COSMOLOGY = ag.Cosmology(0.3, 0.7)
HINTS = ag.Hints(box_size=100.0, redshift=0.0, cosmology=COSMOLOGY)


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(halo_columns, "_UNFILTERED_ROW_COUNT", 300)
    monkeypatch.setattr(halo_columns, "_MOVED_ROW_COUNT", 250)
    monkeypatch.setattr(halos, "READ_ROWS", 700)
    monkeypatch.setattr(text_rows, "_BLOCK_BYTES", 8192)
    monkeypatch.setattr(text_rows, "_MIN_COMPILED_BYTES", 20_000)


def draw_columns(count=3000, host_fraction=0.6, no_parent=-1):
    rng = np.random.default_rng(0)
    ids, mass = rng.permutation(count) + 1, (10 ** rng.uniform(11, 14, count)).round(-8)
    columns = {"id": ids, "mvir": mass}
    columns["rvir"] = (1000 * compute_halo_radius(mass, "vir", COSMOLOGY, 0.0)).round(3)
    columns |= {name: rng.uniform(0, 100.2, count).round(5) for name in "xyz"}
    columns |= {f"v{name}": rng.normal(0, 300, count).round(2) for name in "xyz"}
    return columns | {"pid": np.where(rng.random(count) < host_fraction, no_parent, ids[::-1])}


def write_columns(columns, path):
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.update(columns)
        return path
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    lines = ["#" + " ".join(columns), *(" ".join(map(str, row)) for row in rows), ""]
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt") as file:
        file.write("\n".join(lines))
    return path


def assert_same_hosts(path):
    full, actual = ag.read_halos(path, HINTS), read_hosts(path, HINTS)
    expected = full[full.is_host]
    expected = expected[np.argsort(expected.id)]
    assert 100 < len(actual) < len(full)
    for name in "id", "position", "mass", "radius", "is_host":
        assert_array_equal(getattr(actual, name), getattr(expected, name), strict=True)
    assert_array_equal(actual.velocity, expected.velocity.astype(np.float32), strict=True)
    assert not actual.properties
    return actual


@pytest.mark.parametrize("name", ["halos.list", "halos.list.gz", "halos.h5"])
@pytest.mark.parametrize("no_parent", [-1, 0, 2**32 - 1])
def test_hosts_are_the_rows_without_a_parent(tmp_path, name, no_parent):
    columns = draw_columns(no_parent=no_parent)
    hosts = assert_same_hosts(write_columns(columns, tmp_path / name))
    rows = np.flatnonzero(columns["pid"] == no_parent)
    rows = rows[np.argsort(columns["id"][rows])]
    assert_array_equal(hosts.id, columns["id"][rows])
    assert_array_equal(hosts.mass, columns["mvir"][rows])


@pytest.mark.parametrize("omitted", [["pid"], ["id"]])
def test_missing_columns_are_derived_from_all_rows(tmp_path, omitted):
    columns = {name: values for name, values in draw_columns().items() if name not in omitted}
    columns["x"][1500:], columns["y"][1500:] = columns["x"][:1500], columns["y"][:1500]
    columns["z"][1500:] = columns["z"][:1500] + 0.01
    assert_same_hosts(write_columns(columns, tmp_path / "halos.list"))


def test_subhalo_with_id_zero_makes_zero_a_parent_id(tmp_path):
    columns = draw_columns()
    columns["pid"] = np.where(columns["pid"] < 0, columns["id"], 0)
    columns["id"][-1], columns["pid"][-1] = 0, 5
    hosts = assert_same_hosts(write_columns(columns, tmp_path / "halos.h5"))
    assert len(hosts) == np.count_nonzero(columns["pid"] == columns["id"])


@pytest.mark.parametrize("suffix", [".h5", ".fits", ".parquet"])
def test_native_file_is_streamed_without_properties(tmp_path, suffix):
    source = write_columns(draw_columns(), tmp_path / "halos.list")
    ag.write_halos(ag.read_halos(source, HINTS, properties=["vx"]), tmp_path / f"native{suffix}")
    assert_same_hosts(tmp_path / f"native{suffix}")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("mvir", -1e12, "mass is negative in row 2500"), ("scale", 0.5, "of 2 epochs")],
)
def test_rejects_an_invalid_subhalo(tmp_path, name, value, message):
    columns = draw_columns() | {"scale": np.ones(3000)}
    columns["pid"][2500], columns[name][2500] = columns["id"][0], value
    with pytest.raises(ag.InputError, match=message):
        read_hosts(write_columns(columns, tmp_path / "halos.h5"), HINTS)


def measure_peak_bytes(read):
    read()  # imports
    tracemalloc.start()
    try:
        return read(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_is_that_of_the_hosts(tmp_path):
    path = write_columns(draw_columns(200_000, host_fraction=0.2), tmp_path / "halos.h5")
    hosts, peak = measure_peak_bytes(lambda: read_hosts(path, HINTS))
    assert peak < 100 * len(hosts)


@pytest.mark.parametrize("no_parent", [-1, 0])
def test_lightcone_is_streamed_without_its_subhalos(tmp_path, monkeypatch, no_parent):
    monkeypatch.setattr(lightcones, "READ_ROWS", 700)
    columns = draw_columns(100_000, host_fraction=0.2, no_parent=no_parent)
    path = write_columns(columns, tmp_path / "halos.h5")
    hosts, peak = measure_peak_bytes(lambda: lightcones.read_lightcone_hosts(path, COSMOLOGY))
    rows = np.flatnonzero(columns["pid"] == no_parent)
    rows = rows[np.argsort(columns["id"][rows])]
    assert_array_equal(hosts.id, columns["id"][rows])
    assert_array_equal(hosts.mass, columns["mvir"][rows])
    assert_array_equal(hosts.position[:, 2], columns["z"][rows].astype(np.float32))
    assert peak < 100 * len(hosts)


def test_properties_can_be_omitted(tmp_path):
    columns = draw_columns()
    path = write_columns(
        columns | {"vpeak": columns["rvir"], "scale": np.ones(3000), "desc_id": columns["id"]},
        tmp_path / "halos.list",
    )
    ag.write_halos(
        expected := ag.read_halos(path, HINTS, properties=["vpeak"]), tmp_path / "native.h5"
    )
    assert "vpeak" in expected.properties
    for source in path, tmp_path / "native.h5":
        actual = read_halos_without_properties(source, HINTS, particles=None)
        assert not actual.properties
        assert_array_equal(actual.velocity, expected.velocity.astype(np.float32), strict=True)
        for name in "id", "position", "mass", "radius", "is_host":
            assert_array_equal(getattr(actual, name), getattr(expected, name), strict=True)
