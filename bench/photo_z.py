"""Photometric redshifts: speed against scikit-learn, and with --data accuracy on zCOSMOS."""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import numba
import numpy as np
from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor
from sklearn.neighbors import KNeighborsRegressor

import addgals_gpu as ag
from addgals_gpu.backend import HostArray
from bench import photo_z_zcosmos as zcosmos
from bench.photo_z_zcosmos import Sample
from bench.tools import NOT_INSTALLED, is_installed, select_size, start_table, time_call

_FOLD_COUNT = 5
_BAND_SETS = "fuv nuv u b g v r i ic z j k", "u b g v r i z j k", "u g r i z", "g r i z"


def compute_scatter(estimate: HostArray, redshift: HostArray) -> tuple[float, str]:
    """Return the normalised median absolute deviation of dz / (1 + z), and its outlier rate."""
    residual = (estimate - redshift) / (1 + redshift)
    deviation = float(np.median(abs(residual - np.median(residual))))
    return 1.4826 * deviation, f"{np.mean(abs(residual) > 0.15):.2%}"


def _draw_sample(galaxy_count: int) -> Sample:
    """Return random mixtures of the five templates at i = 20 to 24, with LSST-like noise."""
    rng = np.random.default_rng(0)
    redshift = 0.02 + 1.6 * rng.beta(2, 3, galaxy_count)
    coeffs = rng.dirichlet(np.ones(5), galaxy_count) * [1, 1e-4, 1e-2, 1, 0.1]
    bands = [f"lsst_y1_{band}" for band in "ugrizy"]
    magnitudes = ag.apparent_magnitudes(coeffs, bands, redshift, "Om0=0.3,h=0.7", backend="cpu")
    magnitudes += rng.uniform(20, 24, (galaxy_count, 1)) - magnitudes[:, 3:4]
    flux_err = np.full(magnitudes.shape, 0.015)
    return Sample(rng.normal(10 ** (9 - 0.4 * magnitudes), flux_err), flux_err, redshift)


def _measure_speed(galaxy_count: int, backend: str) -> None:
    training_size = min(galaxy_count, 50_000)
    sample = _draw_sample(training_size + galaxy_count)
    training = sample.select_rows(slice(training_size))
    test = sample.select_rows(slice(training_size, None))
    add_row = start_table(
        f"Training on {training_size:,} galaxies in 6 bands, and predicting {galaxy_count:,}",
        ["estimator", "training, s", "prediction, s", "over ours", "scatter", "outliers"],
    )
    training_seconds, estimator = time_call(ag.train_photo_z, *training)
    seconds, result = time_call(estimator.predict, test.flux, test.flux_err, backend=backend)
    scatter = compute_scatter(result.redshift, test.redshift)
    add_row("ours, with features and errors", training_seconds, seconds, "1×", *scatter)
    features, queries = (zcosmos.compute_peer_features(s, training) for s in (training, test))
    jobs, trees = numba.get_num_threads(), len(estimator.redshift_forest.sizes)
    peers = {
        "10 nearest neighbours": KNeighborsRegressor(10, n_jobs=jobs),
        f"{trees} extra trees, as small as ours": ExtraTreesRegressor(
            trees, min_samples_leaf=4, bootstrap=True, n_jobs=jobs
        ),
        "random forest, default": RandomForestRegressor(select_size(100, tiny=4), n_jobs=jobs),
    }
    for name, peer in peers.items():
        training_seconds, _ = time_call(peer.fit, features, training.redshift)
        peer_seconds, estimate = time_call(peer.predict, queries)
        cells = training_seconds, peer_seconds, f"{peer_seconds / seconds:.1f}×"
        add_row(f"scikit-learn, {name}", *cells, *compute_scatter(estimate, test.redshift))


def cross_validate(predict: Callable[[Sample, Sample], HostArray], sample: Sample) -> HostArray:
    """Return ``predict(training, test)`` of each fold, joined along the last axis in row order."""
    folds = np.random.default_rng(0).permutation(len(sample.redshift)) % _FOLD_COUNT
    results = [
        predict(sample.select_rows(folds != fold), sample.select_rows(folds == fold))
        for fold in range(_FOLD_COUNT)
    ]
    return np.concatenate(results, axis=-1)[..., np.argsort(np.argsort(folds, kind="stable"))]


def predict_with_ours(training: Sample, test: Sample) -> HostArray:
    """Return the redshifts and the errors of `test`, as two rows."""
    return np.array(ag.train_photo_z(*training).predict(test.flux, test.flux_err, backend="cpu"))


def _measure_accuracy(data: Path, directory: Path) -> None:
    real = zcosmos.read_zcosmos(data)
    mock = zcosmos.create_matching_mock(real, data, directory)
    add_row = start_table(
        f"{_FOLD_COUNT}-fold cross-validation on {len(real.redshift):,} galaxies of zCOSMOS",
        ["bands", "estimator", "scatter", "outliers", "within the error"],
    )
    for names in _BAND_SETS:
        bands = [list(zcosmos.FILTERS).index(name) for name in names.split()]
        for title, sample in ("ours", real), ("ours, on the matching mock", mock):
            estimate, error = cross_validate(predict_with_ours, sample.select_bands(bands))
            coverage = f"{np.mean(abs(estimate - sample.redshift) < error):.1%}"
            add_row(names, title, *compute_scatter(estimate, sample.redshift), coverage)
        for name in ("neighbours", "forest", "extra trees") if len(bands) in (5, 12) else ():
            predict = functools.partial(zcosmos.predict_with_sklearn, name)
            estimate = cross_validate(predict, real.select_bands(bands))
            add_row(names, f"scikit-learn, {name}", *compute_scatter(estimate, real.redshift), "")
    cells: tuple[object, ...] = NOT_INSTALLED, ""
    if is_installed("desc_bpz"):
        cells = compute_scatter(zcosmos.predict_with_bpz(real, data), real.redshift)
    add_row(" ".join(zcosmos.BPZ_BANDS), "BPZ", *cells, "")


def main() -> None:
    """Print the table of speed, or with --data that of accuracy."""
    parser = argparse.ArgumentParser("python -m bench.photo_z", description=__doc__)
    parser.add_argument("--galaxies", type=int, default=select_size(300_000, tiny=500))
    parser.add_argument("--backend", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--data", type=Path, help="the parent of zcosmos/ and nbody/")
    arguments = parser.parse_args()
    if arguments.data is None:
        _measure_speed(arguments.galaxies, arguments.backend)
        return
    with tempfile.TemporaryDirectory() as directory:
        _measure_accuracy(arguments.data.resolve(), Path(directory))


if __name__ == "__main__":
    main()
