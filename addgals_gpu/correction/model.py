"""A trained halo correction, and its predictions from halo features."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from addgals_gpu.backend import Backend, HostArray
from addgals_gpu.correction.calibration import Calibration
from addgals_gpu.correction.forests import Forest
from addgals_gpu.correction.regression import Regression
from addgals_gpu.correction.remapping import Remapping
from addgals_gpu.cosmology import Cosmology

PRESETS = "paper", "default"


class Prediction(NamedTuple):
    """For each halo, the probability that it has a match, and its mass in Msun/h if it is kept."""

    probability: HostArray
    mass: HostArray
    threshold: float

    @property
    def is_kept(self) -> HostArray:
        """Whether each halo is kept."""
        return self.probability >= self.threshold

    @property
    def kept_mass(self) -> HostArray:
        """The masses, with 0 for the halos that are discarded."""
        return self.mass * self.is_kept


@dataclass(frozen=True, kw_only=True, eq=False)
class Epoch:
    """The parts of a correction that are fitted at each redshift of its training."""

    redshift: float
    threshold: float  # the minimum probability of a kept halo
    calibration: Calibration | None
    remapping: Remapping
    top_ratio: float  # M_high / M_low, above the training range
    ranges: HostArray  # (features, 3): the minimum, median and maximum in training


@dataclass(frozen=True, kw_only=True, eq=False)
class Correction:
    """A halo correction from `train_correction` or `read_correction`. Masses are in Msun/h."""

    preset: str
    features: tuple[str, ...]  # the first is the log mass
    regression: Regression | None  # of the features and the crowding; not in "paper" or format 1
    # One for the probability, and one for the regression's residual in units of its scatter, or
    # without a regression for log(M_high / M_low). The paper's gives it and log M_high.
    forests: tuple[Forest, ...]
    spacing: float | None  # of the coarse particles in Mpc/h, or None if crowding is not used
    epochs: tuple[Epoch, ...]  # by increasing redshift
    particle_mass: float
    high_particle_mass: float
    mass_definition: str
    high_mass_definition: str
    cosmology: Cosmology | None
    record: dict[str, Any]  # the parameters and test scores of the training
    files: tuple[Path, ...] = ()

    @property
    def source(self) -> str:
        """The model's name in messages."""
        return f"the model {self.files[0]}" if self.files else "the model"

    @property
    def name(self) -> str:
        """The model's name in figures."""
        return self.files[0].name if self.files else f"{self.preset} preset"

    @property
    def least_log_mass(self) -> float:
        """The log10 mass below which halos are lighter than in training, and are discarded."""
        return min(float(epoch.ranges[0, 0]) for epoch in self.epochs) - 0.01

    def weight_epochs(self, redshift: float) -> list[tuple[float, Epoch]]:
        """Return the one or two epochs nearest to `redshift`, with weights linear in ln(1 + z)."""
        knots = np.log1p([epoch.redshift for epoch in self.epochs])
        index = round(float(np.interp(math.log1p(redshift), knots, np.arange(len(knots)))), 3)
        weights = (1 - abs(index - i) for i in range(len(knots)))
        return [(w, epoch) for w, epoch in zip(weights, self.epochs, strict=True) if w > 0]

    def append_epoch(self, table: HostArray, epoch: Epoch) -> HostArray:
        """Return the features `table`, with ln(1 + z) of `epoch` if the model has several."""
        if len(self.epochs) == 1:
            return table
        return np.column_stack([table, np.full(len(table), np.log1p(epoch.redshift), np.float32)])

    def join_tables(self, tables_by_epoch: Sequence[Sequence[HostArray]]) -> HostArray:
        """Return the feature tables of all epochs as one, each extended by `append_epoch`."""
        groups = zip(tables_by_epoch, self.epochs, strict=True)
        return np.concatenate([self.append_epoch(t, e) for tables, e in groups for t in tables])

    def predictor(
        self, backend: Backend, redshift: float
    ) -> Callable[[HostArray, Any], Prediction]:
        """Return a function of the features and the crowding (or None) of halos at `redshift`.

        It runs on `backend`. Its masses are multiples of the high-resolution particle mass.
        """
        predictors = [forest.create_predictor(backend) for forest in self.forests]
        epochs, regression = self.weight_epochs(redshift), self.regression
        threshold = sum(weight * epoch.threshold for weight, epoch in epochs)

        def predict_at_epoch(table: HostArray, crowding: Any, epoch: Epoch) -> HostArray:
            table, log_low = self.append_epoch(table, epoch), table[:, 0].astype(np.float64)
            estimate: Any = 0 if self.preset == "paper" else log_low
            scatter: Any = 1
            if regression is not None:
                estimate = regression.predict_log_mass(np.column_stack([table, crowding]))
                scatter = regression.compute_scatter(log_low)
                table = np.column_stack([table, estimate.astype(np.float32)])
            probability, output = np.hstack([predict(table) for predict in predictors]).T
            log_mass = estimate + scatter * output
            if epoch.calibration is not None:
                probability, log_mass = epoch.calibration(probability, log_mass, crowding)
            mass, is_above = 10 ** epoch.remapping(log_mass), log_low > epoch.ranges[0, 2]
            mass[is_above] = epoch.top_ratio * 10 ** log_low[is_above]
            probability[is_above], probability[log_low < self.least_log_mass] = 1, 0
            return np.array([probability, mass])

        def predict_masses(table: HostArray, crowding: HostArray | None) -> Prediction:
            outputs = [w * predict_at_epoch(table, crowding, epoch) for w, epoch in epochs]
            probability, mass = np.sum(outputs, axis=0)
            mass = np.rint(mass / self.high_particle_mass).clip(1) * self.high_particle_mass
            return Prediction(probability, mass.astype(np.float32), threshold)

        return predict_masses

    def summary(self) -> dict[str, str]:
        """Return the headings and values that ``addgals info`` prints."""
        record = self.record
        lines = {
            "halo correction": f"the {self.preset} preset, grown by {record['library']}",
            "particle mass": f"{self.particle_mass:.4g} to {self.high_particle_mass:.4g} Msun/h",
            "halo masses": f"{self.mass_definition} to {self.high_mass_definition}",
            "redshift": ", ".join(f"{epoch.redshift:.5g}" for epoch in self.epochs),
            "matched": "{high_matched:.2%} of {high_halos:,} high-resolution halos, "
            "{low_matched:.2%} of {low_halos:,} low-resolution ones".format(**record),
            "forests": " and ".join(
                f"{len(forest.sizes)} trees of {len(forest.child):,} nodes"
                for forest in self.forests
            ),
            "keep threshold": ", ".join(f"{epoch.threshold:.3f}" for epoch in self.epochs),
            "clustering": "calibrated" if self.spacing else "not calibrated",
            "test volume": "AUC {auc:.3f}; the matched halos that it keeps have a median mass "
            "error of {mass_error:.3f} dex, from {uncorrected_error:.3f}".format(**record),
        }
        ranges = np.stack([epoch.ranges for epoch in self.epochs], axis=2)
        for name, (minima, medians, maxima) in zip(self.features, ranges, strict=True):
            minimum, median, maximum = minima.min(), np.median(medians), maxima.max()
            lines[f"feature {name}"] = f"{minimum:.4g} to {maximum:.4g}, median {median:.4g}"
        return lines
