"""The baselines and the default models of ``addgals correct report``."""

import re
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

import addgals_gpu as ag
from addgals_gpu.cli.correction import app
from addgals_gpu.demo.files import write_snapshot
from addgals_gpu.report import correction as report
from addgals_gpu.report.plots import PALETTE
from tests.support.halo_pairs import create_known_pair, draw_member_particles


@pytest.fixture
def samples(monkeypatch):
    """Draw no figures, and collect the samples that the report would measure."""
    collected = {}
    monkeypatch.setattr(report.PredictionFigures, "build_sections", lambda *_: [])
    monkeypatch.setattr(report, "iter_statistic_sections", lambda _, s: collected.update(s) or [])
    return collected


def test_report_trains_the_model_of_four_features(samples):
    low, high = create_known_pair(3, 1500)
    page = ag.correction_report(low, high, backend="cpu")
    assert "There is no model of four features" in page
    assert "No snapshots were given" in page
    dispersion = np.random.default_rng(0).random(len(low))
    low = replace(low, properties=low.properties | {"disp": dispersion})
    page = ag.correction_report(low, high, backend="cpu")
    names = "HADRON", "paper, 3 features", "paper, 4 features", "default preset"
    assert re.findall("<th>(.*?)</th>", page)[3:7] == list(names)
    assert len(samples) == 6 <= len(PALETTE)
    features = "log_sigma_v,delta,log_sigma"
    model = ag.train_correction(low, high, preset="paper", features=features, backend="cpu")
    expected = ag.correct_halos(model, low, backend="cpu")
    assert np.array_equal(samples["paper, 4 features"].mass, expected.mass)


def test_particles_option_changes_the_hadron_sample(samples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, halos in zip(["low", "high"], pair := create_known_pair(3, 1500), strict=True):
        ag.write_halos(halos, f"{name}.h5")
        write_snapshot(draw_member_particles(halos), tmp_path / f"{name}.hdf5")
    ag.write_correction(ag.train_correction(*pair, backend="cpu"), "model.h5")

    def run_report(options):
        arguments = f"report low.h5 high.h5 --model model.h5 --backend cpu --overwrite {options}"
        CliRunner().invoke(app, arguments.split(), catch_exceptions=False)
        return samples["HADRON"]

    from_halos, from_particles = run_report(""), run_report("--particles low.hdf5 high.hdf5")
    assert "each run’s particles" in (tmp_path / "correction.html").read_text("utf-8")
    assert np.array_equal(from_particles.mass, np.sort(pair[1].mass)[::-1])
    assert not np.array_equal(from_particles.id, from_halos.id)
    with pytest.raises(ag.InputError, match="is an input"):
        run_report("--particles low.hdf5 high.hdf5 -o high.hdf5")
