"""Configurations, dry runs, and lightcones from the command line."""

import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import addgals_gpu as ag
from addgals_gpu import console
from addgals_gpu.pipeline.config import create_schema, read_config
from addgals_gpu.pipeline.schema import list_keys
from tests.support.galaxies import assert_same_catalogs
from tests.support.interrupts import stop_at
from tests.support.paths import ROOT
from tests.support.run_command import BOX, CONE


def test_a_run_finds_halos_once_and_corrects_them(addgals):
    particles = ag.read_particles("snapshot.hdf5")
    low = ag.find_groups(particles, min_members=3)
    high = replace(low, mass=1.5 * low.mass, particle_mass=low.particle_mass / 8)
    model = ag.train_correction(low, high, min_members=8, features=["log_sigma"])
    ag.write_correction(model, "model.h5")
    stages = "halos: groups.h5\n    fof: {min_members: 3}\n    correction: model.h5"
    text = BOX.replace("halos: halos.list", stages)
    assert "groups" in addgals("run run.yaml --dry-run", text)
    addgals("run run.yaml")
    expected = ag.populate(
        particles, ag.correct_halos(model, low), seed=3, min_halo_mass=1e13, tile_size=23
    )
    assert_array_equal(ag.read_catalog("out.h5")["halo_mass"], expected["halo_mass"])
    mtime = Path("groups.h5").stat().st_mtime_ns
    addgals("run run.yaml --overwrite")
    assert Path("groups.h5").stat().st_mtime_ns == mtime
    for changed, message in [
        (
            text.replace("min_members: 3", "linking: 0.17").replace("out.h5", "b.h5"),
            "fof0.17 masses",
        ),
        (
            text.replace("min_members: 3", "min_members: 4").replace("out.h5", "b.h5"),
            "groups.h5 exists, but was made from other",
        ),
        (
            text.replace("groups.h5", "halos.list").replace("out.h5", "b.h5"),
            "not made by a run's fof",
        ),
    ]:
        with pytest.raises(SystemExit, match=message):
            addgals("run run.yaml", changed)


def test_run_equals_populate_with_paths_relative_to_the_file(addgals, tmp_path, monkeypatch):
    inputs = ag.read_particles("snapshot.hdf5"), ag.read_halos("halos.list")
    expected = ag.populate(*inputs, seed=3, min_halo_mass=1e13, tile_size=23)
    monkeypatch.setattr(console, "_LOG_INTERVAL_SECONDS", 0)
    assert re.search(
        r"R_delta: \d+% at [\d,.]+.*/s, about \d+ s left", addgals("run run.yaml", BOX)
    )
    expected.attrs["format_version"] = 1
    assert_same_catalogs(ag.read_catalog("out.h5"), expected)
    with pytest.raises(SystemExit, match="the output exists"):
        addgals("run run.yaml")
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    ag.run(tmp_path / "run.yaml", overwrite=True)
    assert os.listdir() == []


def test_spelling_and_encoding_variants_give_the_same_config(tmp_path):
    typed = BOX.replace("min_halo_mass: 1e13", "Min-Halo-Mass: '1.0E+13'  # Msun/h")
    typed = typed.replace("  - particles", "    particles") + "sky:\n\nresources:\n  workers: ~\n"
    (tmp_path / "a.yaml").write_text(BOX)
    (tmp_path / "b.yaml").write_text("---\n" + typed, "utf-8-sig", newline="\r\n")
    first, second = (read_config(tmp_path / f"{n}.yaml") for n in "ab")
    assert first.model_dump() == second.model_dump()
    (tmp_path / "c.yaml").write_text(BOX.replace("halos: halos.list", "input_redshifts: 0:0.5"))
    config = read_config(tmp_path / "c.yaml")
    assert config.simulations[0].input_redshifts == "0:0.5"  # to YAML, that is 0.5 in base 60


def test_the_template_is_valid_and_has_every_key(addgals):
    addgals("init")
    with pytest.raises(SystemExit, match="the output exists"):
        addgals("init")
    text = Path("addgals.yaml").read_text()
    assert read_config(Path("addgals.yaml")).output == Path("galaxies.h5")
    text = text.replace("# shapes: true", "shapes: true")
    Path("all.yaml").write_text(re.sub(r"(?m)^( +)# ( *[a-z_]+:)", r"\1\2", text))
    config = read_config(Path("all.yaml"))
    for section in (
        config,
        config.galaxies,
        config.sky,
        config.resources,
        config.seds,
        config.observe,
        *config.simulations,
    ):
        assert section.model_fields_set == set(type(section).model_fields)
    page = (ROOT / "docs/configuration.md").read_text("utf-8")
    assert all(f"`{key}`" in page for _, key in list_keys(create_schema()))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seed", "sead", "no key galaxies.sead; did you mean seed?"),
        ("output", "ouput", "did you mean output?"),
        ("halos:", "halo:", "no key simulations.halo; did you mean halos?"),
        ("seed: 3", "workers: 3", "workers belongs under resources"),
        ("seed: 3", "aparent_limit: 20", "did you mean sky.apparent_limit?"),
        ("seed: 3", "xyz: 3", "the keys there are model, method"),
        ("seed: 3", "seed: three", "galaxies.seed is 'three'; input should be a valid integer"),
        ("seed: 3", "method: best", "'auto', 'classes' or 'paper'"),
        ("seed: 3", "seed: 3\n  seed: 4", "duplicate key 'seed' at line 7"),
        ("seed: 3", "seed: [3", "not valid YAML in line"),
        ("seed: 3", "seed: &a [*a]", "nested too deeply"),
        ("output: out.h5", "", "output is missing"),
        ("output: out.h5", "output: run.yaml", "the file is an input"),
        ("output: out.h5", "output: out.h5\nsky: full", "sky must contain keys and values"),
        ("output: out.h5", "output: out.h5\nsky: {z_min: 0.1}", "z_min is for lightcones"),
        ("output: out.h5", "output: out.h5\nresources: {memory: 1MB}", "raise --memory"),
        ("    halos: halos.list", "", "needs its halo list"),
        (BOX, "", "must contain keys and values"),
    ],
)
def test_error_names_the_invalid_key(addgals, old, new, message):
    with pytest.raises(SystemExit, match=f"^error: .*{re.escape(message)}"):
        addgals("run run.yaml", BOX.replace(old, new))
    assert sorted(os.listdir()) == ["halos.list", "run.yaml", "snapshot.hdf5"]


@pytest.mark.parametrize(("text", "output", "tolerance"), [(BOX, "out.h5", 0), (CONE, "sky", 0.4)])
def test_a_dry_run_estimates_the_run_and_writes_nothing(addgals, text, output, tolerance):
    plan = addgals("run run.yaml --dry-run", text)
    assert sorted(os.listdir()) == ["halos.list", "run.yaml", "snapshot.hdf5"]
    assert re.search(r"tiles +\d+ of [\d.]+ Mpc/h.*memory +about .*B.*output +about", plan, re.S)
    galaxies = int(re.search(r"galaxies +about ([\d,]+)", plan)[1].replace(",", ""))
    addgals("run run.yaml")
    assert len(ag.read_catalog(output)) == pytest.approx(galaxies, rel=tolerance)


def test_run_from_snapshots_to_pixels_resumes(addgals, monkeypatch):
    text = CONE.replace("90", "50")
    stop_at(monkeypatch, "cone1-table-1")
    with pytest.raises(KeyboardInterrupt):
        addgals("run run.yaml", text)
    with pytest.raises(SystemExit, match="differs in: apparent_limit"):
        addgals("run run.yaml", text.replace("17", "18"))
    with pytest.raises(SystemExit, match=r"far\.h5 was built from other snapshots or settings"):
        addgals("run run.yaml", text.replace("9, 9, 9", "9, 9, 8"))
    log = addgals("run run.yaml", text)
    assert "far.h5, which is already built" in log
    assert "only 50% of the particles may hold one" in log
    assert not [name for name in os.listdir() if name.endswith((".work", ".part"))]

    actual = ag.read_catalog("sky")
    expected = ag.populate_lightcone(
        [ag.open_lightcone(name) for name in ("near.h5", "far.h5")], apparent_limit=17, tile_size=50
    )
    assert_same_catalogs(replace(actual[np.argsort(actual["id"])], attrs=expected.attrs), expected)
    assert expected.attrs.items() <= actual.attrs.items()
    assert_array_equal(
        *(catalog.tables["completeness"]["mag_limit"] for catalog in (actual, expected))
    )
    assert len(ag.read_catalog("sky/randoms")) == 2 * len(actual)
    assert Path("sky/mask.fits").exists()
    assert "apparent_limit = 17" in addgals("info sky")


def test_populate_takes_a_lightcone(addgals):
    extent = "--z-max 0.02 --footprint ra=0:40,dec=0:40"
    addgals(f"lightcone snapshot.hdf5 --halos halos.list {extent} -o c.h5")
    addgals("populate c.h5 --footprint ra=5:30,dec=0:40 --z-min 0.005 --mag-limit -18 -o out.fits")
    options = {"footprint": "ra=5:30,dec=0:40", "z_min": 0.005, "mag_limit": -18}
    expected = ag.populate_lightcone(ag.open_lightcone("c.h5"), **options)
    expected.attrs["format_version"] = 1
    assert_same_catalogs(ag.read_catalog("out.fits"), expected)
    for options, message in [
        ("-o c.h5 --overwrite", "the file is an input"),
        ("-o . --overwrite", "the directory contains the input"),
        ("-o new.h5 --randoms 3", "requires a directory"),
        ("-o new --nside 3", "nside"),
        ("-o new --z-max 0.5", "does not contain"),
    ]:
        with pytest.raises(SystemExit, match=message):
            addgals(f"populate c.h5 {options}")
