"""The statistics of ``addgals stats`` by name, each measured as a table with units.

To add one, write a function that returns its table and add an entry to `STATISTICS`.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from addgals_gpu import __version__, defaults
from addgals_gpu.arrays import validate_integer
from addgals_gpu.backend import Backend, HostArray
from addgals_gpu.catalog import Catalog, Label, require_attribute, require_column
from addgals_gpu.errors import InputError
from addgals_gpu.stats import abundance, angular
from addgals_gpu.stats.binning import (
    DEGREES_PER_UNIT,
    BinOptions,
    compute_angle_edges,
    compute_magnitude_bin_edges,
    compute_mass_edges,
    compute_profile_edges,
    compute_separation_edges,
    get_default_pi_max,
)
from addgals_gpu.stats.correlation import Correlation, bias, measure_matter_wp, two_point
from addgals_gpu.stats.fourier import bispectrum, power_spectrum
from addgals_gpu.stats.jackknife import Estimate
from addgals_gpu.stats.samples import get_snapshot_attrs, validate_same_snapshot

_MAX_COVARIANCE_ROWS = 2000

_log = logging.getLogger(__name__)

type _Columns = dict[str, tuple[HostArray | Estimate, str]]  # values and unit, by name


def _create_table(columns: _Columns) -> Catalog:
    """Return `columns` as a catalogue. An estimate adds columns for its error and covariance."""
    values, labels = {}, {}
    for name, (data, unit) in columns.items():
        values[name] = (data.value if isinstance(data, Estimate) else data).ravel()
        labels[name] = Label(unit, "")
        if isinstance(data, Estimate) and len(data.stack) > 1:
            values[f"{name}_error"] = data.error.ravel()
            labels[f"{name}_error"] = Label(unit, "Jackknife error")
            if len(values[name]) <= _MAX_COVARIANCE_ROWS:
                values[f"{name}_covariance"] = data.covariance
                labels[f"{name}_covariance"] = Label(
                    unit and f"({unit})^2", "Jackknife covariance with each row"
                )
    return Catalog(values, labels=labels)


def _create_bin_columns(
    name: str, edges: HostArray, unit: str, *, repeat: int = 1, tile: int = 1
) -> _Columns:
    """Return the bounds of each bin `repeat` times in a row, and that sequence `tile` times."""
    return {
        f"{name}_{suffix}": (np.tile(np.repeat(bounds, repeat), tile), unit)
        for suffix, bounds in (("low", edges[:-1]), ("high", edges[1:]))
    }


def _get_weights(catalog: Catalog | None, name: str | None) -> HostArray | None:
    """Return the column `name`, or None if `catalog` has none."""
    if catalog is None or name is None or name not in catalog:
        return None
    return require_column(catalog, name)


def _get_points(sample: Catalog, cross: Catalog | None, weights: str | None) -> dict[str, Any]:
    """Return the positions and weights as keywords. Only `sample` must have the column."""
    points = {
        "position": require_column(sample, "position"),
        "weights": None if weights is None else require_column(sample, weights),
    }
    if cross is not None:
        validate_same_snapshot(sample, cross)
        points["other"] = require_column(cross, "position")
        points["other_weights"] = _get_weights(cross, weights)
    return points


def _correlate_sample(
    sample: Catalog,
    bins: BinOptions,
    cross: Catalog | None = None,
    randoms: Catalog | None = None,
    cross_randoms: Catalog | None = None,
    weights: str | None = None,
    line_of_sight: str | None = None,
    **options: Any,
) -> Correlation:
    """Call `two_point` on catalogues, with its remaining `options`."""
    box_size = sample.attrs.get("box_size")
    if box_size is None and randoms is None:
        raise InputError(
            f"{sample.source} is not a periodic box, so it needs randoms (--randoms) or --box-size"
        )
    if line_of_sight is None:
        line_of_sight = "midpoint" if box_size is None else "z"
    return two_point(
        **_get_points(sample, cross, weights),
        edges=compute_separation_edges(box_size, bins),
        box_size=box_size if randoms is None else None,
        randoms=None if randoms is None else require_column(randoms, "position"),
        random_weights=_get_weights(randoms, weights),
        other_randoms=None if cross_randoms is None else require_column(cross_randoms, "position"),
        other_random_weights=_get_weights(cross_randoms, weights),
        line_of_sight=line_of_sight,
        **options,
    )


def _create_rp_columns(result: Correlation) -> _Columns:
    edges = result.binning.edges
    pi_max = np.full(len(edges) - 1, result.binning.pi_max)
    return _create_bin_columns("rp", edges, "Mpc/h") | {"pi_max": (pi_max, "Mpc/h")}


def _measure_xi(**arguments: Any) -> _Columns:
    result = _correlate_sample(**arguments)
    return _create_bin_columns("r", result.binning.edges, "Mpc/h") | {"xi": (result.xi, "")}


def _measure_wp(sample: Catalog, pi_max: float | None, **arguments: Any) -> _Columns:
    pi_max = get_default_pi_max(sample.attrs.get("box_size")) if pi_max is None else pi_max
    result = _correlate_sample(sample, pi_max=pi_max, **arguments)
    return _create_rp_columns(result) | {"wp": (result.projected(), "Mpc/h")}


def _measure_smu(mu_bins: int, **arguments: Any) -> _Columns:
    result = _correlate_sample(mu_bins=mu_bins, **arguments)
    edges = result.binning.edges
    return {
        **_create_bin_columns("s", edges, "Mpc/h", repeat=mu_bins),
        **_create_bin_columns("mu", np.linspace(0, 1, mu_bins + 1), "", tile=len(edges) - 1),
        "xi": (result.xi, ""),
    }


def _measure_multipoles(**arguments: Any) -> _Columns:
    result, orders = _correlate_sample(**arguments), (0, 2, 4)
    return {
        "order": (np.repeat(orders, len(result.binning.edges) - 1), ""),
        **_create_bin_columns("s", result.binning.edges, "Mpc/h", tile=len(orders)),
        "xi": (result.multipoles(orders), ""),
    }


def _measure_bias(
    sample: Catalog, particles: Catalog, bins: BinOptions, pi_max: float | None, **options: Any
) -> _Columns:
    validate_same_snapshot(sample, particles)
    pi_max = get_default_pi_max(require_attribute(sample, "box_size")) if pi_max is None else pi_max
    result = _correlate_sample(sample, bins, pi_max=pi_max, **options)
    matter = measure_matter_wp(particles, result.binning.edges, pi_max=pi_max, **options)
    return _create_rp_columns(result) | {"bias": (bias(result.projected(), matter), "")}


def _compute_k_edges(box_size: float, mesh: int, bins: BinOptions) -> HostArray:
    """Return by default steps of the fundamental wavenumber, up to the Nyquist frequency."""
    max_count, step = validate_integer(mesh, "the mesh", 4) // 2, 2 * math.pi / box_size
    low, high = bins.resolve_edges(step, max_count * step, 1, linear=True)[[0, -1]]
    count = max(min(math.floor((high - low) / step + 1e-9), max_count), 1)
    if bins.edges is None and bins.count is None and bins.linear is not False:
        bins = replace(bins, high=min(low + count * step, high))
    return bins.resolve_edges(low, high, count, linear=True)


def _measure_power(
    sample: Catalog, bins: BinOptions, cross: Catalog | None, weights: str | None, **options: Any
) -> _Columns:
    box_size = require_attribute(sample, "box_size")
    edges = _compute_k_edges(box_size, options["mesh"], bins)
    points = _get_points(sample, cross, weights)
    result = power_spectrum(**points, box_size=box_size, k_edges=edges, **options)
    return {
        **_create_bin_columns("k", edges, "h/Mpc"),
        "k": (result.k, "h/Mpc"),
        "modes": (result.modes, ""),
        **{name: (getattr(result, name), "(Mpc/h)^3") for name in ("p0", "p2", "p4")},
        "shot_noise": (np.full(len(result.k), result.shot_noise), "(Mpc/h)^3"),
    }


def _measure_bispectrum(sample: Catalog, weights: str | None, **options: Any) -> _Columns:
    points = _get_points(sample, None, weights)
    result = bispectrum(**points, box_size=require_attribute(sample, "box_size"), **options)
    units = {"theta": "rad", "k3": "h/Mpc", "b": "(Mpc/h)^6", "shot_noise": "(Mpc/h)^6"}
    return {name: (values, units.get(name, "")) for name, values in vars(result).items()}


def _measure_luminosity_function(sample: Catalog, bins: BinOptions, jackknife: int) -> _Columns:
    edges = compute_magnitude_bin_edges(sample, bins)
    result = abundance.luminosity_function(sample, edges, jackknife=jackknife)
    return _create_bin_columns("mag", edges, "mag") | {"phi": (result, "1/(mag (Mpc/h)^3)")}


def _measure_mass_function(hosts: Catalog, bins: BinOptions, jackknife: int) -> _Columns:
    edges = compute_mass_edges(hosts, bins)
    result = abundance.mass_function(hosts, edges, jackknife=jackknife)
    return _create_bin_columns("mass", edges, "Msun/h") | {"density": (result, "1/(dex (Mpc/h)^3)")}


def _measure_occupation(
    sample: Catalog, hosts: Catalog, bins: BinOptions, jackknife: int
) -> _Columns:
    edges = compute_mass_edges(hosts, bins)
    split = abundance.occupation(sample, hosts, edges, jackknife=jackknife)._asdict()
    return _create_bin_columns("mass", edges, "Msun/h") | {k: (v, "") for k, v in split.items()}


def _measure_clf(sample: Catalog, hosts: Catalog, bins: BinOptions, jackknife: int) -> _Columns:
    edges = compute_magnitude_bin_edges(sample, bins)
    split = abundance.conditional_luminosity_function(sample, hosts, edges, jackknife=jackknife)
    columns = {name: (estimate, "1/mag") for name, estimate in split._asdict().items()}
    return _create_bin_columns("mag", edges, "mag") | columns


def _measure_satellite_fraction(
    sample: Catalog, hosts: Catalog, bins: BinOptions, jackknife: int
) -> _Columns:
    edges = compute_magnitude_bin_edges(sample, bins)
    result = abundance.satellite_fraction(sample, hosts, edges, jackknife=jackknife)
    return _create_bin_columns("mag", edges, "mag") | {"fraction": (result, "")}


def _measure_profile(
    sample: Catalog, hosts: Catalog, bins: BinOptions, backend: Backend, jackknife: int
) -> _Columns:
    edges = compute_profile_edges(require_attribute(sample, "box_size"), bins)
    result = abundance.radial_profile(sample, hosts, edges, jackknife=jackknife, backend=backend)
    return _create_bin_columns("r", edges, "Mpc/h") | {"density": (result, "1/(Mpc/h)^3")}


def _measure_angular(
    function: Callable[..., Any],
    samples: list[Catalog],
    bins: BinOptions,
    angle_unit: str,
    **options: Any,
) -> _Columns:
    """Call `function` with `samples` and edges, and return the columns of its result."""
    edges = compute_angle_edges(samples[-1], bins, angle_unit)
    result = function(*samples, edges * DEGREES_PER_UNIT[angle_unit], **options)
    return {
        **_create_bin_columns("theta", edges, angle_unit),
        "theta": (result.theta / DEGREES_PER_UNIT[angle_unit], angle_unit),
        **{k: (value, "") for k, value in vars(result).items() if isinstance(value, Estimate)},
        "pairs": (result.pair_weights, ""),
        "pixel_size": (result.pixel_sizes / DEGREES_PER_UNIT[angle_unit], angle_unit),
    }


def _flag_resolved_bins(columns: _Columns, sources: list[Catalog], shear: str | None) -> _Columns:
    """Add the column ``resolved``, which is 0 below the smallest trusted angle of the lensing."""
    arcminutes = max(source.attrs.get("lensing", {}).get("min_angle", 0) for source in sources)
    if not arcminutes or str(shear).lower() == "intrinsic":
        return columns
    low, unit = columns["theta_low"]
    min_angle = arcminutes / 60 / DEGREES_PER_UNIT[unit]
    is_resolved = np.asarray(low) >= min_angle * (1 - 1e-9)
    if not is_resolved.all():
        _log.warning(
            f"{(~is_resolved).sum()} of {len(is_resolved)} bins start below {min_angle:.3g} "
            f"{unit}, the smallest trusted angle of the catalogue's lensing, so their signal is "
            "too low; they have resolved = 0"
        )
    return columns | {"resolved": (is_resolved.astype(np.int16), "")}


def _measure_wtheta(
    sample: Catalog, cross: Catalog | None, cross_randoms: Catalog | None, **options: Any
) -> _Columns:
    options |= {"other": cross, "other_randoms": cross_randoms}
    return _measure_angular(angular.angular_correlation, [sample], **options)


def _measure_gammat(sample: Catalog, cross: Catalog, **options: Any) -> _Columns:
    columns = _measure_angular(angular.tangential_shear, [sample, cross], **options)
    return _flag_resolved_bins(columns, [cross], options["shear"])


def _measure_xipm(sample: Catalog, cross: Catalog | None, **options: Any) -> _Columns:
    columns = _measure_angular(angular.shear_correlation, [sample], other=cross, **options)
    return _flag_resolved_bins(columns, [sample, cross or sample], options["shear"])


class Statistic(NamedTuple):
    """A statistic's function, which takes all of its `inputs` and `options` as keywords."""

    measure_columns: Callable[..., _Columns]
    inputs: tuple[str, ...]  # some of sample, hosts, particles, bins and backend
    options: dict[str, Any]  # with their defaults
    allows_redshift_space: bool = False

    @property
    def is_angular(self) -> bool:
        """Whether it uses angles on the sky, and no distances."""
        return "angle_unit" in self.options


_POINTS = "sample", "bins", "backend"
_MEMBERS = "sample", "hosts", "bins"
_JACKKNIFE: dict[str, Any] = {"jackknife": defaults.JACKKNIFE_REGIONS}
_PAIRS = _JACKKNIFE | dict.fromkeys(
    ["cross", "randoms", "cross_randoms", "weights", "line_of_sight"]
)
_MESH = {
    "weights": None,
    "mesh": defaults.MESH_SIZE,
    "window": defaults.MESH_WINDOW,
    "interlace": True,
}
_ANGLES = _JACKKNIFE | {"angle_unit": "deg"} | dict.fromkeys(["cross", "weights", "exact"])
_TRIANGLE = {"k1": defaults.BISPECTRUM_K1, "k2": defaults.BISPECTRUM_K2}

STATISTICS = {
    "xi": Statistic(_measure_xi, _POINTS, _PAIRS, True),
    "wp": Statistic(_measure_wp, _POINTS, _PAIRS | {"pi_max": None}, True),
    "smu": Statistic(_measure_smu, _POINTS, _PAIRS | {"mu_bins": defaults.SMU_MU_BINS}, True),
    "multipoles": Statistic(
        _measure_multipoles, _POINTS, _PAIRS | {"mu_bins": defaults.MULTIPOLE_MU_BINS}, True
    ),
    "bias": Statistic(_measure_bias, (*_POINTS, "particles"), _JACKKNIFE | {"pi_max": None}),
    "power": Statistic(_measure_power, _POINTS, _MESH | {"cross": None}, True),
    "bispectrum": Statistic(_measure_bispectrum, ("sample", "backend"), _TRIANGLE | _MESH, True),
    "luminosity-function": Statistic(_measure_luminosity_function, ("sample", "bins"), _JACKKNIFE),
    "mass-function": Statistic(_measure_mass_function, ("hosts", "bins"), _JACKKNIFE),
    "occupation": Statistic(_measure_occupation, _MEMBERS, _JACKKNIFE),
    "clf": Statistic(_measure_clf, _MEMBERS, _JACKKNIFE),
    "satellite-fraction": Statistic(_measure_satellite_fraction, _MEMBERS, _JACKKNIFE),
    "profile": Statistic(_measure_profile, (*_MEMBERS, "backend"), _JACKKNIFE),
    "wtheta": Statistic(
        _measure_wtheta, _POINTS, _ANGLES | dict.fromkeys(["randoms", "cross_randoms"])
    ),
    "gammat": Statistic(_measure_gammat, _POINTS, _ANGLES | dict.fromkeys(["randoms", "shear"])),
    "xipm": Statistic(_measure_xipm, _POINTS, _ANGLES | {"shear": None}),
}


def get_statistic(name: str) -> Statistic:
    """Return the entry of `STATISTICS` for `name`."""
    if name not in STATISTICS:
        raise InputError(f"there is no statistic {name!r}; choose from {', '.join(STATISTICS)}")
    return STATISTICS[name]


def measure_statistic(name: str, values: dict[str, Any]) -> Catalog:
    """Return the table of the statistic `name`, with its inputs and options from `values`."""
    statistic = get_statistic(name)
    inputs = {key: values[key] for key in statistic.inputs}
    options = {key: values.get(key, default) for key, default in statistic.options.items()}
    table = _create_table(statistic.measure_columns(**inputs, **options))
    catalog = inputs["sample" if "sample" in inputs else "hosts"]
    settings = {k: v for k, v in options.items() if isinstance(v, int | float | str)}
    table.attrs.update(get_snapshot_attrs(catalog), kind="statistic", statistic=name)
    table.attrs.update(program_version=__version__, settings=settings | {"rows": len(catalog)})
    return table
