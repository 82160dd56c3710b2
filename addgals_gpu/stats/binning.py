"""Bin edges, their defaults, and the geometry in which pairs are counted."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from addgals_gpu import defaults
from addgals_gpu.arrays import validate_array, validate_integer, validate_number
from addgals_gpu.backend import HostArray, to_host
from addgals_gpu.catalog import Catalog, get_magnitude_limit, require_column
from addgals_gpu.errors import InputError, prefix_errors
from addgals_gpu.sky.coordinates import compute_unit_vectors
from addgals_gpu.stats.samples import require_angles

_MAX_BIN_COUNT = 100_000
_MAX_ANGLE_BIN_COUNT = 2000
_DEFAULT_ANGLES = 2.5 / 60, 250 / 60, 20  # the range in degrees and the bins of DES

DEGREES_PER_UNIT = {"deg": 1.0, "arcmin": 1 / 60, "arcsec": 1 / 3600, "rad": 180 / math.pi}


def validate_edges(
    edges: Any, name: str, unit: str, h: float | None = None, *, signed: bool = False
) -> HostArray:
    """Return `edges` in `unit` as ascending float64, which are not negative unless `signed`."""
    values = to_host(validate_array(edges, name, unit=unit, h=h)).astype(np.float64)
    if not 2 <= len(values) <= _MAX_BIN_COUNT + 1:
        raise InputError(
            f"{name} must contain 2 to {_MAX_BIN_COUNT + 1:,} values, not {len(values):,}"
        )
    if (is_unsorted := np.diff(values) <= 0).any():
        first, second = values[np.argmax(is_unsorted) :][:2]
        raise InputError(f"{name} must increase, but {first:g} is followed by {second:g}")
    if values[0] < 0 and not signed:
        raise InputError(f"{name} must not be negative, but start at {values[0]:g}")
    return values


@dataclass(frozen=True)
class BinOptions:
    """The user's options for bins. A field that is None takes the statistic's default."""

    edges: tuple[float, ...] | None = None
    low: float | None = None
    high: float | None = None
    count: int | None = None
    linear: bool | None = None

    def resolve_edges(
        self, low: float, high: float, count: int, *, linear: bool = False
    ) -> HostArray:
        """Return the edges, with `low`, `high`, `count` and `linear` as the defaults."""
        if self.edges is not None:
            if self != BinOptions(self.edges):
                raise InputError("give either the edges, or the range and number of the bins")
            return validate_edges(self.edges, "the bin edges", "", signed=True)
        low = validate_number(low if self.low is None else self.low, "the first bin edge")
        high = validate_number(high if self.high is None else self.high, "the last bin edge")
        count = count if self.count is None else self.count
        count = validate_integer(count, "the number of bins", 1, _MAX_BIN_COUNT)
        if low >= high:
            raise InputError(f"the bins must increase, but run from {low:g} to {high:g}")
        if linear if self.linear is None else self.linear:
            return np.linspace(low, high, count + 1)
        if low <= 0:
            raise InputError(f"logarithmic bins must start above zero, not {low:g}; pass --linear")
        return np.geomspace(low, high, count + 1)


_DEFAULT_BINS = BinOptions()


def get_default_pi_max(box_size: float | None) -> float:
    """Return the paper's π_max in Mpc/h, or a quarter of `box_size` if that is smaller."""
    return min(defaults.PI_MAX, (box_size or math.inf) / 4)


def compute_separation_edges(box_size: float | None, bins: BinOptions = _DEFAULT_BINS) -> HostArray:
    """Return by default the paper's 13 bins from 0.1 to 40 Mpc/h, or to `box_size` / 4."""
    return bins.resolve_edges(0.1, min(40.0, (box_size or math.inf) / 4), 13)


def compute_profile_edges(box_size: float, bins: BinOptions = _DEFAULT_BINS) -> HostArray:
    """Return by default 10 bins from 0.05 to 3 Mpc/h, or to `box_size` / 2."""
    return bins.resolve_edges(0.05, min(3, box_size / 2), 10)


def validate_angle_edges(edges: Any) -> HostArray:
    """Return `edges` as ascending angles from 0 to 180 degrees."""
    edges = validate_edges(edges, "the bin edges", "deg")
    if edges[-1] > 180 * (1 + 1e-6):
        raise InputError(
            f"the last bin edge is {edges[-1]:g} degrees, but no angle exceeds 180; "
            "for another unit, pass --angle-unit"
        )
    if len(edges) - 1 > _MAX_ANGLE_BIN_COUNT:
        raise InputError(
            f"there can be {_MAX_ANGLE_BIN_COUNT:,} bins of angle, not {len(edges) - 1:,}"
        )
    return np.minimum(edges, 180)


def compute_angle_edges(
    sample: Catalog, bins: BinOptions = _DEFAULT_BINS, unit: str = "deg"
) -> HostArray:
    """Return by default 20 bins from 2.5′ to 250′, without those beyond the radius of the field.

    `bins` and the result are in `unit`. A field under 8′ in radius gets 20 bins up to that radius.
    """
    if unit not in DEGREES_PER_UNIT:
        raise InputError(
            f"the angle unit must be one of {', '.join(DEGREES_PER_UNIT)}, not {unit!r}"
        )
    low, high, count = _DEFAULT_ANGLES
    if bins.edges is None and bins.high is None:
        ra, dec = require_angles(sample, "the sample")
        directions = compute_unit_vectors(*(angle[:: 1 + len(ra) // 10_000] for angle in (ra, dec)))
        radius = math.degrees(np.linalg.norm(directions - directions.mean(axis=0), axis=1).max())
        edges = np.geomspace(low, high, count + 1)
        if (inner_count := int((edges[1:] <= radius).sum())) >= 5:
            high, count = edges[inner_count], inner_count
        elif radius > 1e-6:
            low, high = radius / 100, radius
    low, high = low / DEGREES_PER_UNIT[unit], high / DEGREES_PER_UNIT[unit]
    if bins.high is not None and bins.high <= low:
        low = bins.high / 100
    with prefix_errors(f"angles in {unit}"):
        return bins.resolve_edges(low, high, count)


def compute_magnitude_bin_edges(
    catalog: Catalog,
    bins: BinOptions = _DEFAULT_BINS,
    step: float = 0.25,
    limit: float | None = None,
) -> HostArray:
    """Return by default bins of `step` magnitudes down to `limit`, or to the limit of `catalog`."""
    magnitude = require_column(catalog, "mag_r")
    limit = get_magnitude_limit(catalog) if limit is None else limit
    faint = limit if math.isfinite(limit) else float(magnitude.max()) + 1e-5
    count = math.floor((faint - magnitude.min(initial=faint)) / step) + 1
    return bins.resolve_edges(faint - count * step, faint, count, linear=True)


def compute_mass_edges(
    hosts: Catalog, bins: BinOptions = _DEFAULT_BINS, step: float = 0.2
) -> HostArray:
    """Return by default bins of `step` dex, from the lowest mass of `hosts`."""
    mass = require_column(hosts, "halo_mass")
    low = float(mass[mass > 0].min(initial=1e17))
    count = math.floor(math.log10(mass.max(initial=low) / low) / step) + 1
    return bins.resolve_edges(low, low * 10 ** (count * step), count)


@dataclass(frozen=True, eq=False)
class Binning:
    """Bins of separation, each of which includes its lower edge and excludes its upper one.

    If `projected`, the `edges` are in r_p, with `columns` equal bins in |π| up to `pi_max`.
    Otherwise they are in s, with equal bins in |μ|. The line of sight is the z axis or, with
    `midpoint`, the direction from the origin to a pair's midpoint.
    """

    edges: HostArray
    columns: int
    pi_max: float
    midpoint: bool

    @classmethod
    def from_arguments(
        cls,
        edges: Any,
        pi_max: float | None,
        pi_bins: int | None,
        mu_bins: int | None,
        line_of_sight: str,
        box_size: float | None,
    ) -> Self:
        """Validate the arguments of these names of `pair_counts` or `two_point`."""
        edges = validate_edges(edges, "the bin edges", "Mpc/h")
        if pi_max is None and pi_bins is not None:
            raise InputError("pi_bins needs pi_max")
        if pi_max is not None and mu_bins is not None:
            raise InputError("bins are in pi or in mu, so give pi_max or mu_bins but not both")
        column_count = validate_integer(
            next(count for count in (mu_bins, pi_bins, 1) if count is not None),
            "the number of bins in pi or mu",
            1,
            _MAX_BIN_COUNT // (len(edges) - 1),
        )
        if line_of_sight not in ("z", "midpoint"):
            raise InputError(f"the line of sight must be z or midpoint, not {line_of_sight!r}")
        if pi_max is not None:
            pi_max = validate_number(pi_max, "pi_max", positive=True, unit="Mpc/h")
        if box_size is not None:
            if line_of_sight != "z":
                raise InputError("in a periodic box the line of sight must be z")
            for name, value in ("the last bin edge", edges[-1]), ("pi_max", pi_max or 0):
                if value > box_size / 2 * (1 + 1e-12):
                    raise InputError(f"{name}, {value:g}, is above half the box, {box_size / 2:g}")
            edges, pi_max = np.minimum(edges, box_size / 2), pi_max and min(pi_max, box_size / 2)
        return cls(edges, column_count, pi_max or math.inf, line_of_sight == "midpoint")

    @property
    def projected(self) -> bool:
        """Whether the edges are in r_p."""
        return math.isfinite(self.pi_max)

    @property
    def reach(self) -> tuple[float, float, float]:
        """The squared separations from which no pair counts: across z, along z, and in total."""
        radial, axial = float(self.edges[-1] * self.edges[-1]), self.pi_max * self.pi_max
        if not self.projected:
            return math.inf, math.inf, radial
        if self.midpoint:
            return math.inf, math.inf, (radial + axial) * (1 + 1e-9)
        return radial, axial, math.inf

    @property
    def volumes(self) -> HostArray:
        """The volume of each (radial bin, column), in (Mpc/h)³."""
        if self.projected:
            volumes = 2 * self.pi_max * math.pi * np.diff(self.edges**2)
        else:
            volumes = 4 / 3 * math.pi * np.diff(self.edges**3)
        return np.outer(volumes, np.full(self.columns, 1 / self.columns))
