"""The halo correction from files: its commands, its report and the statistics in that."""

import re
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from typer.testing import CliRunner

import addgals_gpu as ag
from addgals_gpu.backend import get_backend
from addgals_gpu.cli.correction import app
from addgals_gpu.correction.apply import correct_halos
from addgals_gpu.correction.metrics import CorrectionEvaluator, HaloSelection, match_abundance
from addgals_gpu.io.corrections import read_correction
from addgals_gpu.io.simulations.halos import HaloFile
from addgals_gpu.report import correction as report
from addgals_gpu.report.correction_sections import build_mass_function_panel, format_mean_deviations
from tests.support.halo_pairs import COARSE, FINE, add_property, create_known_pair

CPU = get_backend("cpu")


def run_correct(arguments):
    CliRunner().invoke(app, [*arguments.split(), "--backend", "cpu"], catch_exceptions=False)


@pytest.fixture(scope="module")
def pair():
    return create_known_pair(3, 1500)


@pytest.fixture(scope="module")
def input_directory(pair, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pair")
    for name, halos in zip(["low", "high"], pair, strict=True):
        ag.write_halos(halos, directory / f"{name}.h5")
    run_correct(f"train {directory}/low.h5 {directory}/high.h5 -o {directory}/model.h5")
    return directory


@pytest.fixture
def directory(input_directory, tmp_path, monkeypatch):
    shutil.copytree(input_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("output", ["out.h5", "out.parquet"])
def test_apply_command_equals_python_function(directory, pair, monkeypatch, output):
    monkeypatch.setattr(HaloFile.iter_chunks, "__defaults__", (400,))
    run_correct(f"apply model.h5 low.h5 -o {output}")
    actual = ag.read_halos(output)
    expected = correct_halos(read_correction("model.h5"), pair[0], backend="cpu")
    assert 0.3 < len(actual) / len(pair[0]) < 0.7
    for name in "id", "position", "velocity", "mass", "particle_mass", "mass_definition":
        assert np.array_equal(getattr(actual, name), getattr(expected, name))
    assert np.array_equal(actual.properties["mass_low"], pair[0].mass[actual.id])


def test_train_reads_high_resolution_in_chunks(directory, pair, monkeypatch):
    monkeypatch.setattr(HaloFile.iter_chunks, "__defaults__", (100,))
    run_correct("train low.h5 high.h5 -o heavy.h5 --min-members 200")
    expected = ag.train_correction(*pair, min_members=200, backend="cpu")
    assert expected.record["high_halos"] == (pair[1].mass >= 200 * FINE).sum()
    assert read_correction("heavy.h5").record == expected.record


def test_plain_tables_train_the_same_model(directory, pair):
    for name, halos in zip(["low", "high"], pair, strict=True):
        columns = dict(
            zip("x y z vx vy vz".split(), [*halos.position.T, *halos.velocity.T], strict=True)
        )
        columns |= {"mass": halos.mass} | halos.properties
        rows = np.column_stack(list(columns.values()))
        np.savetxt(f"{name}.csv", rows, delimiter=",", header=",".join(columns), comments="")
    header_options = (
        f"--box-size {pair[0].box_size} --redshift 0 --mass-definition fof --particle-mass {COARSE}"
    )
    run_correct(f"train low.csv high.csv -o table.h5 {header_options} --high-particle-mass {FINE}")
    run_correct(f"apply table.h5 low.csv -o out.h5 {header_options}")
    low, high = (replace(halos, cosmology=None) for halos in pair)  # as in the tables
    expected = correct_halos(ag.train_correction(low, high, backend="cpu"), low, backend="cpu")
    assert ag.read_halos("out.h5").mass == pytest.approx(expected.mass, rel=1e-6)


def test_corrected_halos_get_central_galaxies(simulation, tmp_path, monkeypatch):
    """The simulated finer run has the same groups, with 1.5 times the mass."""
    monkeypatch.chdir(tmp_path)
    particles = simulation[0]
    low = ag.find_groups(particles, min_members=3, backend="cpu")
    ag.write_halos(low, "low.h5")
    ag.write_halos(
        replace(low, mass=1.5 * low.mass, particle_mass=low.particle_mass / 8), "high.h5"
    )
    run_correct("train low.h5 high.h5 -o model.h5 --min-members 8 --features log_sigma,log_spin_p")
    run_correct("apply model.h5 low.h5 -o out.h5")
    before, after = (
        ag.populate(particles, halos, min_halo_mass=1e12, backend="cpu")
        for halos in (replace(low, mass=1.5 * low.mass), ag.read_halos("out.h5"))
    )
    before, after = (c[c["central"] & (c["halo_mass"] > 5e12)] for c in (before, after))
    assert len(before) > 10
    assert after["halo_mass"] == pytest.approx(before["halo_mass"], rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("apply model.h5 fast.h5 -o out.h5", "fast.h5 does not fit the model model.h5"),
        ("apply model.h5 high.h5 -o out.h5", "high.h5 has particle mass 1e.10"),
        ("apply low.h5 model.h5 -o out.h5", "low.h5: not a halo correction"),
        ("apply model.h5 model.h5 -o out.h5", "contains correction, not halos"),
        ("apply model.h5 low.h5 -o low.h5 --overwrite", "is an input"),
        ("apply model.h5 low.h5 -o fast.h5", "the output exists"),
        ("train low.h5 high.h5 -o high.h5 --overwrite", "is an input"),
        ("train high.h5 low.h5 -o out.h5", "the heavier particles, comes first"),
        ("train low.h5 high.h5 fast.h5 -o out.h5", "fast.h5 has no partner"),
        ("train low.h5 high.h5 fast.h5 high.h5 -o fast.h5 --overwrite", "is an input"),
        ("train low.h5 high.h5 -o out.fits", "name it .h5"),
        ("report low.h5 high.h5 --model model.h5 -o model.h5 --overwrite", "is an input"),
    ],
)
def test_bad_input_changes_no_file(directory, pair, arguments, message):
    ag.write_halos(add_property(pair[0], "disp_v", 1000), "fast.h5")
    before = {path: path.read_bytes() for path in directory.iterdir()}
    with pytest.raises(ag.InputError, match=message):
        run_correct(arguments)
    assert {path: path.read_bytes() for path in directory.iterdir()} == before


def test_the_report_has_every_figure(directory, monkeypatch):
    figures = []
    monkeypatch.setattr(report, "embed_figure", lambda figure: (figures.append(figure), 1))
    monkeypatch.setattr(report, "CorrectionEvaluator", partial(CorrectionEvaluator, regions=2))
    shutil.copy("model.h5", "<b>.h5")
    run_correct("report low.h5 high.h5 --model <b>.h5")
    page = (directory / "correction.html").read_text("utf-8")
    assert set(re.findall(r"fig\. (\d+)", page)) == set(map(str, range(3, 14)))
    assert "<th>abundance matching</th><th>HADRON</th><th>&lt;b&gt;.h5</th>" in page
    assert "the quarter on which no model was trained" in page
    assert "P₂, redshift space, by mass" in page
    assert len(figures) == page.count("<img") == 12


def test_abundance_matching_preserves_rank(pair):
    low, high = pair
    actual = match_abundance(low, high)
    assert sorted(actual.mass) == sorted(high.mass)
    assert (np.diff(low.mass[actual.id]) <= 0).all()
    assert (np.diff(actual.mass) <= 0).all()
    assert low.mass[actual.id].min() >= np.delete(low.mass, actual.id).max()


def test_the_summary_gives_a_known_offset():
    high = create_known_pair(0, 40_000)[1]
    thinned = high[np.random.default_rng(0).random(len(high)) < 0.8]
    panel = build_mass_function_panel(
        CorrectionEvaluator(high, COARSE, CPU), {"same": high, "thinned": thinned}
    )
    same, fewer = format_mean_deviations([panel])
    assert same == "+0.0%"
    mean, error = map(float, re.fullmatch(r"−(.+)% ± (.+)%", fewer).groups())
    assert mean == pytest.approx(20, abs=3 * error)
    assert error == pytest.approx(100 * np.sqrt(0.16 / (high.mass > 25 * COARSE).sum()), rel=0.7)


def test_swapping_regions_gives_the_error_of_a_difference(pair):
    """Against the scatter between catalogues that each have a third of their halos moved."""
    rng, high = np.random.default_rng(0), pair[1]
    evaluator, spectra = CorrectionEvaluator(high, COARSE, CPU), []
    for trial in range(20):
        shifts = rng.uniform(0, high.box_size, (len(high), 3)) * (rng.random((len(high), 1)) < 0.3)
        moved = replace(high, position=high.position + shifts)
        spectra.append(evaluator.measure_power(moved, HaloSelection(0), errors=trial == 0))
    scatter = np.std([spectrum.value[0] for spectrum in spectra], axis=0)
    assert 0.8 < np.median(spectra[0].error[0] / scatter) < 2


def test_the_test_volume_is_a_quarter(pair):
    high, edges = pair[1], np.array([0, 1e20])
    inside = (high.position[:, :2] >= high.box_size / 2).all(axis=1)
    evaluator = CorrectionEvaluator(high, COARSE, CPU, test_volume=True)
    assert evaluator.count_halos(high, edges).value == pytest.approx([inside.sum()])
    assert evaluator.volume == pytest.approx(high.box_size**3 / 4)
    assert np.array_equal(
        *(evaluator.measure_power(h, HaloSelection(0)).value for h in (high, high[inside])), True
    )


def test_halos_without_velocities_have_no_redshift_space(pair):
    with pytest.raises(ag.InputError, match="velocity"):
        ag.stats.in_redshift_space(ag.stats.select(replace(pair[1], has_velocities=False)))
