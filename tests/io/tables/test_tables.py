import decimal
import gzip
import math
import pickle

import h5py
import numpy as np
import pytest
from astropy import units as u
from astropy.cosmology.units import littleh
from astropy.table import QTable, Table
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from addgals_gpu import Hints, InputError, open_particles, read_halos, read_particles
from addgals_gpu.io.tables import text_rows
from addgals_gpu.io.tables.registry import open_table
from addgals_gpu.io.tables.text_parser import scan_rows
from addgals_gpu.io.tables.units import LENGTH, MASS, parse_unit_factor
from tests.support import simulations as sim
from tests.support.files import BOX
from tests.support.particle_assertions import assert_expected_particles
from tests.support.simulations import COUNT, IDS, POSITION, VELOCITY

METADATA = {"box_size": BOX, "redshift": 3, "cosmology": sim.COSMOLOGY}
COLUMNS = dict(zip("ID X Y Z VX VY VZ".split(), [IDS, *POSITION.T, *VELOCITY.T], strict=True))
META = {"BoxSize": BOX, "Redshift": 3.0, "Omega_m": 0.3, "h": sim.H}


def write_table(path, table):
    if path.suffix == ".gz":
        path.write_bytes(gzip.compress(write_table(path.with_suffix(""), table).read_bytes(), 1))
    elif path.suffix == ".npy":
        np.save(path, table.as_array())
    elif path.suffix == ".h5":
        table.write(path, path="data", serialize_meta=True)
    else:
        table.write(path, format="ascii.commented_header" if path.suffix == ".txt" else None)
    return path


@pytest.mark.parametrize(
    "suffix", "csv txt csv.gz ecsv ecsv.gz fits fits.gz parquet h5 npy".split()
)
def test_detects_every_format_by_content(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(text_rows, "_BLOCK_BYTES", 20_000)
    if suffix == "parquet":
        pytest.importorskip("pandas")  # which astropy's writer needs
    path = write_table(tmp_path / f"a.{suffix}", Table(COLUMNS)).rename(tmp_path / "a.dat")
    assert_expected_particles(particles := read_particles(path, **METADATA))
    assert_array_equal(particles.id, IDS)
    reader = pickle.loads(pickle.dumps(open_particles(path, **METADATA)))
    assert_array_equal(reader.read(700, 1300).position, POSITION[700:1300])
    with pytest.raises(InputError, match=r"a\.dat: .*--box-size.*--redshift.*--cosmology"):
        read_particles(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(InputError, match=r"a\.dat: "):
        read_particles(path, **METADATA)


@pytest.mark.filterwarnings("ignore:Keyword name")
@pytest.mark.parametrize("suffix", ["ecsv", "fits", "h5", None])
@pytest.mark.parametrize("vectors", [False, True])
def test_reads_declared_units_and_attributes(tmp_path, suffix, vectors):
    position, velocity = POSITION / sim.H * u.Mpc, 1000 * VELOCITY * u.m / u.s
    columns = dict(zip("x y z vx vy vz".split(), [*position.T, *velocity.T], strict=True))
    table = Table(
        {"pos": position, "vel": velocity} if vectors else columns,
        meta=META | {"BoxSize": BOX / sim.H},
    )
    assert_expected_particles(
        read_particles(write_table(tmp_path / f"a.{suffix}", table) if suffix else table)
    )


@pytest.mark.parametrize(
    "options", [{}, {"dtype": ">f8"}, {"compression": "gzip", "chunks": (99, 1)}]
)
def test_reads_every_hdf5_storage_layout(tmp_path, options):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=1024) as file:
        for name, values in ("pos", POSITION), ("vel", VELOCITY):
            file.create_dataset(f"run/particles/{name}", data=values, **options)
        file["run/halos/pos"] = POSITION[:5]
    assert_expected_particles(read_particles(tmp_path / "a.h5", **METADATA))


def test_tables_in_memory():
    records = Table(COLUMNS).as_array()
    kiloparsecs = QTable({"position": 1000 * POSITION * u.kpc / littleh, "velocity": VELOCITY})
    for table in COLUMNS, records, records.astype(records.dtype.newbyteorder()), kiloparsecs:
        assert_expected_particles(particles := read_particles(table, **METADATA))
        assert particles.files == ()
    matrix = np.hstack([VELOCITY, POSITION])
    assert_expected_particles(
        read_particles(matrix, columns="vx=1,vy=2,vz=3,x=4,y=5,z=6", **METADATA)
    )
    with pytest.raises(InputError, match="--columns"):
        read_particles(matrix, **METADATA)
    masked = Table(COLUMNS, masked=True)
    masked["Y"].mask[17] = True
    with pytest.raises(InputError, match="Y is empty in row 17"):
        read_particles(masked, **METADATA)


def test_reads_data_frame():
    frame = pytest.importorskip("pandas").DataFrame(COLUMNS | {"Mvir": 1e12}, index=IDS[::-1])
    frame.attrs = META
    assert_array_equal(read_halos(frame).id, IDS)
    assert_expected_particles(read_particles(frame.drop(columns="Mvir")))


def copy_read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


@pytest.mark.parametrize(
    "convert",
    [
        lambda p: p.astype(">f4"),
        lambda p: p.astype(">f8"),
        lambda p: np.repeat(p, 2, axis=1)[:, ::2],
        np.asfortranarray,
        copy_read_only,
        lambda p: p.astype("i2"),
        lambda p: p.astype(">u8"),
        lambda p: copy_read_only(p - BOX * (p >= BOX / 2)),
        lambda p: np.where(p == 0, BOX, p),
        lambda p: np.where(p == 0, -1e-8, p).astype("f4"),
    ],
)
@pytest.mark.parametrize("is_saved", [False, True])
def test_reads_any_array_layout_and_periodic_image(tmp_path, convert, is_saved):
    before = (array := convert(POSITION.round() % BOX)).copy()
    np.save(tmp_path / "a.npy", array)
    particles = read_particles(tmp_path / "a.npy" if is_saved else array, **METADATA)
    assert_array_equal(particles.position, POSITION.round() % BOX)
    assert particles.position.dtype in (np.float32, np.float64)
    assert_array_equal(array, before)


def test_text_without_a_header_and_with_comments(tmp_path):
    path = tmp_path / "a.txt"
    np.savetxt(path, 1000 * POSITION, header="Box size: 32 Mpc/h\nz = 3\nOm = 0.3; h = 0.68")
    assert_allclose(read_particles(path).position, POSITION)
    np.savetxt(path, np.column_stack([np.arange(COUNT), POSITION]), header="id x y z")
    assert_array_equal(read_particles(path, **METADATA).id, np.arange(COUNT))


def test_names_with_spaces_and_lists_of_one(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "# Om = 0.3, h = 0.7, scale: linear\nMag R,My Mass\n1,2\n"
    )
    table = open_table(path, "any", Hints(columns="mass=my mass"))
    assert {n: v.tolist() for n, v in next(table.iter_chunks(["mag_r", "mass"])).items()} == {
        "mag_r": [1],
        "mass": [2],
    }
    assert table.meta == {"om": "0.3", "h": "0.7"}
    assert_expected_particles(
        read_particles({name: values[:, None] for name, values in COLUMNS.items()}, **METADATA)
    )


def test_text_columns_beside_the_numbers(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "name,colour,rp,wp,err,ok\nM 31,red,1,2,3,True\nb,blue,4,5,6,false\n"
    )
    (chunk,) = open_table(path, "any").iter_chunks(["wp", "ok"])
    assert (chunk["wp"].tolist(), chunk["ok"].tolist()) == ([2, 5], [1, 0])


def test_rejects_list_truncated_in_last_number(tmp_path):
    rows = "x y z vx vy vz mvir\n" + "".join(f"{n} 2 3 4 5 6 1.25e+13\n" for n in range(12))
    (path := tmp_path / "a.txt").write_text(rows[:-1])
    assert read_halos(path).mass[-1] == 1.25e13
    path.write_text(rows[:-2])
    with pytest.raises(InputError, match=r"line 13 ends in '1\.25e\+1', so it was cut"):
        read_halos(path)


def test_rejects_header_with_excess_row_count(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("position", (2**40, 3), "f4", chunks=(1024, 3))
    with (tmp_path / "a.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**40, 3)}
        np.lib.format.write_array_header_1_0(file, header)
    fits = write_table(tmp_path / "a.fits", Table(COLUMNS))
    fits.write_bytes(fits.read_bytes().replace(b"         1500", b"1099511627776"))
    for name in "a.h5", "a.npy", "a.fits":
        with pytest.raises(InputError, match=f"{name}: .*(not written in full|truncated)"):
            read_particles(tmp_path / name, **METADATA)


@pytest.mark.parametrize(
    ("unit", "internal_unit", "expected"),
    [
        ("h^-1 kpc", LENGTH, 1e-3),
        ("ckpc/h", LENGTH, 1e-3),
        ("Mpc littleh-1", LENGTH, 1),
        ("Mpc", LENGTH, 0.5),
        ("10^10 M_sun/h", MASS, 1e10),
        ("10**10 solMass", MASS, 5e9),
        ("1e+10 solMass / littleh", MASS, 1e10),
    ],
)
def test_spellings_of_units(unit, internal_unit, expected):
    assert parse_unit_factor(unit, internal_unit, h=0.5) == expected


@pytest.mark.parametrize(
    "hints",
    [
        {"columns": "x"},
        {"columns": "stars.x=y"},
        {"length_unit": "km/s"},
        {"box_size": -1},
        {"mass_definition": "200"},
    ],
)
def test_rejects_invalid_hints(hints):
    with pytest.raises(InputError, match=r"must be|not one like"):
        Hints(**hints)


CELLS = st.one_of(
    st.builds(
        format, st.floats(-1e20, 1e20), st.sampled_from([".5f", ".4e", ".12E", "+g", ".17g"])
    ),
    st.text("0123456789.e-x\0", max_size=5),
)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.integers(-(10**19), 10**19), CELLS), min_size=1, max_size=3),
    st.sampled_from(" ,"),
)
def test_compiled_parser_is_exact_or_declines(rows, separator):
    block = "".join(f"{number}{separator}?{separator}{cell}\n" for number, cell in rows).encode()
    if (actual := scan_rows(block, separator, 3, [0, 2], [True, False])) is not None:
        assert [column.tolist() for column in actual] == [
            [n for n, _ in rows],
            [float(c) for _, c in rows],
        ]


def parse_cells(cells):
    columns = scan_rows("".join(f"{cell}\n" for cell in cells).encode(), " ", 1, [0], [False])
    return columns and columns[0].tolist()


@pytest.mark.parametrize("spec", ["", ".17g", ".18e", ".25e", ".24f"])
def test_compiled_parser_accepts_full_precision(spec):
    rng = np.random.default_rng(0)
    values = rng.normal(size=20_000) * 10 ** rng.uniform(-5 if "f" in spec else -50, 15, 20_000)
    cells = [format(value, spec) for value in [0.0, 0.5, 1e15, 2.0**-10, *values.tolist()]]
    assert parse_cells(cells) == list(map(float, cells))


@settings(max_examples=300, derandomize=True)
@given(st.floats(1e-70, 1e70), st.integers(16, 30), st.integers(-1, 1))
@example(2.0**53, 16, 0)
@example(2.0**53 + 2, 16, 0)
@example(2.0**52 + 1, 17, 0)
def test_compiled_parser_never_misrounds_a_midpoint(value, digit_count, step):
    with decimal.localcontext(prec=digit_count):
        cell = (decimal.Decimal(value) + decimal.Decimal(math.ulp(value) / 2)).normalize()
        cell = str((cell, cell.next_plus(), cell.next_minus())[step])
    assert parse_cells([cell]) in (None, [float(cell)])


@pytest.mark.parametrize(("separator", "end"), [("   ", "\n"), (",", "\r\n"), ("\t", "\r")])
def test_large_text_matches_python_float(tmp_path, monkeypatch, separator, end):
    monkeypatch.setattr(text_rows, "_BLOCK_BYTES", 5000)
    monkeypatch.setattr(text_rows, "_MIN_COMPILED_BYTES", 0)
    rows = [
        [str(2**55 + n), f"{x:.5f}", f"{1e13 * y:.4e}", f"{-z:g}"]
        for n, (x, y, z) in enumerate(POSITION)
    ]
    lines = ["id x y z".replace(" ", separator), *map(separator.join, rows)]
    assert scan_rows(f"{lines[1]}\n".encode(), separator.strip() or " ", 4, [2], [False])
    lines[700:700] = ["", "# a comment"]
    (path := tmp_path / "a.txt").write_bytes(end.join([*lines, ""]).encode())
    chunks = list(open_table(path, "any").iter_chunks(["id", "x", "y", "z"]))
    for index, name in enumerate(chunks[0]):
        actual = np.concatenate([chunk[name] for chunk in chunks]).tolist()
        assert actual == [(float if index else int)(row[index]) for row in rows]
    for invalid_row, message in (
        (rows[0][:3], "has 3 values"),
        ([*rows[0][:3], "nan"], "has 'nan' as z"),
    ):
        path.write_bytes(
            end.join([*lines[:1200], separator.join(invalid_row), *lines[1200:], ""]).encode()
        )
        with pytest.raises(InputError, match=f"line 1201 {message}"):
            list(open_table(path, "any").iter_chunks(["z"]))
