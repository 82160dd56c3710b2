"""Convert noisy fluxes to the features of a photometric redshift forest.

Arrays have a row for each band, and fluxes are in units of the band's median error. Every sum runs
over the bands in one order, without BLAS, so a galaxy's features do not depend on its chunk.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from addgals_gpu.backend import Array, HostArray, get_array_backend, get_array_module, to_host
from cpu_fallback.extra_trees import TABLE_WIDTH

MAX_BANDS = TABLE_WIDTH

_SOFTENING = 2.0  # the flux below which a magnitude is linear
_IMPUTATION_CHUNK_SIZE = 1 << 15  # galaxies; each may require a matrix of its own
_EM_ITERATIONS, _EM_SAMPLE_SIZE = 8, 5000
_MIN_VARIANCE = 1e-5  # added to each band's, so that duplicate bands remain invertible
_MAX_WINDOWS, _MIN_WINDOW_ROWS_PER_BAND = 12, 40


def find_measured(flux: Array, flux_err: Array) -> Array:
    """Return where `flux` is finite, and `flux_err` is finite and positive."""
    xp = get_array_module(flux)
    return xp.isfinite(flux) & xp.isfinite(flux_err) & (flux_err > 0)


def _compute_missing_covariances(
    precision: HostArray, is_missing: HostArray
) -> tuple[HostArray, HostArray]:
    """Return the covariance of the missing bands given the others, and each galaxy's index in it.

    There is one matrix for each distinct column of `is_missing`, with zeros for measured bands.
    """
    bits = 1 << np.arange(len(precision))
    codes, indices = np.unique(bits @ is_missing, return_inverse=True)
    masks = codes[:, None] & bits > 0
    blocks = masks[:, :, None] & masks[:, None, :]
    return np.linalg.inv(np.where(blocks, precision, np.eye(len(precision)))) * blocks, indices


@dataclass(frozen=True, eq=False)
class MagnitudeModel:
    """Asinh magnitudes (Lupton, Gunn & Szalay 1999), and a Gaussian that imputes missing ones."""

    mean: HostArray  # float32 (bands, 1)
    covariance: HostArray

    @classmethod
    def from_fluxes(cls, flux: HostArray, is_measured: HostArray) -> "MagnitudeModel":
        """Fit the Gaussian by expectation maximisation. Each band must have measurements."""
        model = cls(np.zeros((len(flux), 1), np.float32), np.eye(len(flux)))
        magnitudes = model.compute_magnitudes(flux, is_measured)
        mean = np.mean(magnitudes, axis=1, where=is_measured, keepdims=True, dtype=float)
        model = replace(model, mean=mean.astype(np.float32))
        sample = slice(None, None, 1 + flux.shape[1] // _EM_SAMPLE_SIZE)
        flux, is_measured = flux[:, sample], is_measured[:, sample]
        for _ in range(1 if is_measured.all() else _EM_ITERATIONS):
            magnitudes = model.compute_magnitudes(flux, is_measured)
            model.impute_missing(magnitudes, is_measured, model.covariance)
            matrices, indices = _compute_missing_covariances(model.precision, ~is_measured)
            covariance = np.cov(magnitudes) + np.average(matrices, 0, np.bincount(indices))
            mean = model.mean + magnitudes.mean(axis=1, keepdims=True)
            model = cls(mean, covariance + _MIN_VARIANCE * np.eye(len(flux)))
        return model

    @property
    def precision(self) -> HostArray:
        """The inverse of `covariance`."""
        return np.linalg.inv(self.covariance)

    def compute_magnitudes(self, flux: Array, is_measured: Array) -> Array:
        """Return asinh(`flux` / softening) minus its mean, or 0 where not `is_measured`."""
        xp = get_array_module(flux)
        magnitudes = xp.arcsinh(flux * np.float32(1 / _SOFTENING))
        return xp.where(is_measured, magnitudes - xp.asarray(self.mean), np.float32(0))

    def impute_missing(self, magnitudes: Array, is_measured: Array, metric: HostArray) -> Array:
        """Store conditional means in `magnitudes`, and return each galaxy's trace(`metric` C).

        C is the covariance of its missing magnitudes, given the others.
        """
        xp, precision = get_array_module(magnitudes), self.precision
        variance = xp.zeros(magnitudes.shape[1], np.float32)
        incomplete = xp.flatnonzero(~is_measured.all(axis=0))

        def impute_chunk(chunk: slice) -> None:
            galaxies = incomplete[chunk]
            mask = is_measured[:, galaxies]
            matrices, host_indices = _compute_missing_covariances(precision, ~to_host(mask))
            weights = xp.asarray((-matrices @ precision).T.astype(np.float32))
            known, indices = magnitudes[:, galaxies] * mask, xp.asarray(host_indices)
            means = sum(weights[band][:, indices] * known[band] for band in range(len(known)))
            magnitudes[:, galaxies] = known + means
            variance[galaxies] = xp.asarray(np.einsum("pij,ij", matrices, metric), np.float32)[
                indices
            ]

        backend = get_array_backend(magnitudes)
        backend.map_chunks(impute_chunk, len(incomplete), chunk_size=_IMPUTATION_CHUNK_SIZE)
        return variance


def compute_noise_level(flux_err: Array, is_measured: Array) -> Array:
    """Return the sum of ln(`flux_err`) over the measured bands."""
    xp = get_array_module(flux_err)
    logarithms = xp.log(xp.where(is_measured, flux_err, np.float32(1)))
    return sum(logarithms[band] for band in range(len(logarithms)))


def _choose_colours(covariance: HostArray) -> list[tuple[int, int]]:
    """Return all pairs of bands by the variance of their colour, a spanning tree of them first.

    That tree joins bands of adjacent wavelengths, so the order of the bands need not be known.
    """
    variances = np.add.outer(np.diag(covariance), np.diag(covariance)) - 2 * covariance
    components = np.arange(len(covariance))
    tree: list[tuple[int, int]] = []
    remaining: list[tuple[int, int]] = []
    for pair in sorted(itertools.combinations(range(len(covariance)), 2), key=variances.item):
        first, second = components[list(pair)]
        (remaining if first == second else tree).append(pair)
        components[components == second] = first
    return tree + remaining


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """A magnitude, colours, and the directions in which magnitudes change with redshift."""

    reference_band: int
    colours: list[tuple[int, int]]
    directions: HostArray  # float32 (bands, windows, 1)

    @classmethod
    def from_magnitudes(
        cls, magnitudes: HostArray, target: HostArray, model: MagnitudeModel
    ) -> "FeatureMap":
        """Regress `target` on `magnitudes` in half-overlapping windows of `target`.

        A tree splits one feature at a time, and these let it cut across the colours obliquely.
        """
        band_count, order = len(magnitudes), np.argsort(target, kind="stable")
        max_windows = 2 * len(target) // (_MIN_WINDOW_ROWS_PER_BAND * band_count) - 1
        window_count = max(min(_MAX_WINDOWS, TABLE_WIDTH - band_count, max_windows), 0)
        directions = np.empty((band_count, window_count, 1), np.float32)
        for window, halves in enumerate(
            itertools.pairwise(np.array_split(order, window_count + 1))
        ):
            galaxies = np.concatenate(halves)
            covariance = np.cov(magnitudes[:, galaxies], target[galaxies])
            matrix = covariance[:-1, :-1] + _MIN_VARIANCE * np.eye(band_count)
            directions[:, window, 0] = np.linalg.solve(matrix, covariance[:-1, -1])
        colours = _choose_colours(model.covariance)[: TABLE_WIDTH - 1 - window_count]
        return cls(int(model.mean.argmax()), colours, directions)

    @property
    def metric(self) -> HostArray:
        """The positive definite matrix that converts magnitudes' covariance to the target's."""
        directions = self.directions[..., 0].astype(float)
        return directions @ directions.T + _MIN_VARIANCE * np.eye(len(directions))

    def compute_table(self, magnitudes: Array) -> Array:
        """Return the float32 table (galaxies, `TABLE_WIDTH`) of complete `magnitudes`."""
        xp, start = get_array_module(magnitudes), 1 + len(self.colours)
        features = xp.zeros((TABLE_WIDTH, magnitudes.shape[1]), np.float32)
        features[0] = magnitudes[self.reference_band]
        for index, (first, second) in enumerate(self.colours, 1):
            features[index] = magnitudes[first] - magnitudes[second]
        directions = xp.asarray(self.directions)
        for band in range(len(directions)):
            features[start : start + directions.shape[1]] += directions[band] * magnitudes[band]
        return xp.ascontiguousarray(features.T)
