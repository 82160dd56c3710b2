"""Angular two-point functions of positions and shears: w(θ), γ_t and ξ±."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from addgals_gpu.arrays import validate_array
from addgals_gpu.backend import CPU_BACKEND, Backend, HostArray, get_backend, to_host
from addgals_gpu.catalog import Catalog, require_column
from addgals_gpu.errors import InputError, prefix_errors
from addgals_gpu.sky.coordinates import compute_unit_vectors
from addgals_gpu.sky.footprints import Footprint
from addgals_gpu.stats.binning import validate_angle_edges
from addgals_gpu.stats.jackknife import (
    Estimate,
    build_jackknife_stack,
    divide_or_nan,
    fit_survey_regions,
    validate_region_count,
)
from addgals_gpu.stats.randoms import draw_footprint_randoms
from addgals_gpu.stats.samples import require_angles
from addgals_gpu.stats.selection import Expression, find_column_name
from addgals_gpu.stats.sky_pairs import SkyPoints, Term, sum_sky_pairs

SHEARS = {
    "shear": "gamma1, gamma2",
    "ellipticity": "e1, e2",
    "reduced": "gamma1 / (1 - kappa), gamma2 / (1 - kappa)",
    "intrinsic": "e1_true, e2_true",
}
"""The components that the names accepted by ``shear`` stand for."""

_BUZZARD_COLUMN = "tra"  # identifies Buzzard's files, whose GAMMA2 has the opposite sign
_DEFAULT_SHEARS = {  # by the columns that they need
    ("gamma1", "gamma2"): "shear",
    ("e1", "e2"): "ellipticity",
    ("g1", "g2"): "g1, g2",
}
OPTIONAL_SHEAR_COLUMNS = {_BUZZARD_COLUMN}.union(*_DEFAULT_SHEARS)
"""The columns that decide the default shear and its signs."""

_MAX_SHEAR = 98  # catalogues mark a failed measurement with 99 or more
_REGION_FIT_ROWS = 50_000

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class _AngularResult:
    edges: HostArray
    """The bin edges in degrees."""
    pair_weights: HostArray
    """The number of pairs in each bin, or the sum of the products of their weights."""
    pixel_sizes: HostArray
    """The size in degrees of the pixels that each bin was summed over, or 0 if it is exact."""

    @property
    def theta(self) -> HostArray:
        """The area-weighted mean angle of each bin, in degrees."""
        return 2 / 3 * np.diff(self.edges**3) / np.diff(self.edges**2)


@dataclass(frozen=True, eq=False)
class AngularCorrelation(_AngularResult):
    """The result of `angular_correlation`."""

    w: Estimate


@dataclass(frozen=True, eq=False)
class TangentialShear(_AngularResult):
    """The result of `tangential_shear`. Mass around the lenses makes `gamma_t` positive."""

    gamma_t: Estimate
    gamma_x: Estimate


@dataclass(frozen=True, eq=False)
class ShearCorrelation(_AngularResult):
    """The result of `shear_correlation`. `xi_cross` is the mean of γ_t γ_× in both orders."""

    xi_plus: Estimate
    xi_minus: Estimate
    xi_cross: Estimate


def _parse_shear(shear: str) -> list[Expression]:
    """Return the two components that `shear` names or lists."""
    text = SHEARS.get(shear.lower(), shear) if isinstance(shear, str) else shear
    if len(components := Expression.parse(text, is_condition=False)) != 2:
        raise InputError(
            f"the shear must be {', '.join(SHEARS)} or two columns like g1,-g2, not {shear!r}"
        )
    return components


def list_shear_columns(shear: str) -> set[str]:
    """Return the columns that `shear` requires."""
    return {name for component in _parse_shear(shear) for name in component.names}


def find_default_shear(catalog: Catalog) -> str:
    """Return the first of `_DEFAULT_SHEARS` whose columns `catalog` has."""
    for names, shear in _DEFAULT_SHEARS.items():
        if all(find_column_name(catalog, name) for name in names):
            return shear
    raise InputError(
        f"{catalog.source} has no columns gamma1 and gamma2, or e1 and e2; run addgals lens or "
        "addgals shapes on it, or name two columns with --shear (shear=)"
    )


def _compute_shears(catalog: Catalog, shear: str | None) -> HostArray:
    shear = find_default_shear(catalog) if shear is None else shear
    components = _parse_shear(shear)
    shears = np.empty(len(catalog), complex)
    for component, target in zip(components, (shears.real, shears.imag), strict=True):
        values = to_host(component.compute_values(catalog))
        with prefix_errors(catalog.source):
            target[:] = validate_array(values, component.text)
        if shear.lower() == "reduced":
            continue  # it is unbounded where kappa is near 1
        if (largest := np.abs(target).max()) > _MAX_SHEAR:
            raise InputError(
                f"{catalog.source}: {component.text} reaches {largest:g} in size, which is no "
                "shear; exclude such rows with a selection"
            )
    is_mirrored = shear.lower() in ("shear", "reduced") and find_column_name(
        catalog, _BUZZARD_COLUMN
    )
    return shears.conj() if is_mirrored else shears


def _create_point_sets(
    catalogs: dict[str, Catalog],
    shears: Mapping[str, str | None],
    weights: str | None,
    region_sample: Catalog,
    region_count: int,
) -> dict[str, SkyPoints]:
    """Validate `catalogs`, of which those in `shears` have shears, and assign their regions."""
    angles = {name: require_angles(catalog, name) for name, catalog in catalogs.items()}
    samples = [catalog for name, catalog in catalogs.items() if "randoms" not in name]
    if weights is not None and not any(weights in catalog.columns for catalog in samples):
        raise InputError(f"{samples[0].source} has no column {weights} for the weights")
    if region_count > 1:
        ra, dec = require_angles(region_sample, "region_sample")
        stride = 1 + len(ra) // _REGION_FIT_ROWS
        directions = compute_unit_vectors(ra[::stride], dec[::stride])
        try:
            assign_regions = fit_survey_regions(directions, region_count, angular=False)
        except InputError as error:
            raise InputError(
                f"{region_sample.source} has too few distinct points for {region_count} "
                "jackknife regions; pass fewer regions, or 0"
            ) from error

    def find_regions(ra: HostArray, dec: HostArray) -> HostArray:
        if region_count == 1:
            return np.zeros(len(ra), np.int64)
        return np.concatenate(
            CPU_BACKEND.map_chunks(
                lambda rows: assign_regions(compute_unit_vectors(ra[rows], dec[rows])),
                len(ra),
                parallel=True,
            )
        )

    point_sets = {}
    for name, catalog in catalogs.items():
        point_weights = np.ones(len(catalog))
        if weights in catalog.columns:
            point_weights = to_host(require_column(catalog, weights)).astype(np.float64)
            if point_weights.ndim != 1 or point_weights.sum() <= 0:
                raise InputError(
                    f"{catalog.source}: the weights {weights} must be numbers with a positive sum"
                )
        weighted = (
            point_weights * _compute_shears(catalog, shears[name]) if name in shears else None
        )
        point_sets[name] = SkyPoints(
            *angles[name], point_weights, find_regions(*angles[name]), weighted
        )
    return point_sets


class _Measurement:
    """The sums over the pairs of `terms`, and the fields that all results share."""

    def __init__(
        self,
        catalogs: dict[str, Catalog],
        terms: list[Term],
        edges: Any,
        shears: Mapping[str, str | None],
        region_sample: Catalog,
        weights: str | None,
        jackknife: int,
        exact: bool | None,
        backend: str | Backend,
    ) -> None:
        edges, self._region_count = validate_angle_edges(edges), validate_region_count(jackknife)
        self._points = _create_point_sets(
            catalogs, shears, weights, region_sample, self._region_count
        )
        self._sums, pixel_sizes = sum_sky_pairs(
            self._points,
            list(dict.fromkeys(terms)),
            edges,
            self._region_count,
            exact,
            get_backend(backend),
        )
        first, second = terms[0]
        pair_weights = self._sums[terms[0]][0, :, 0] / (2 if first == second else 1)
        self.fields = edges, pair_weights, pixel_sizes
        if empty_count := int((self._sums[terms[-1]][0, :, 0] == 0).sum()):
            _log.warning(
                f"{empty_count} of the bins from {edges[0]:.3g} to {edges[-1]:.3g} degrees have no "
                f"pairs of {' and '.join(dict.fromkeys(terms[-1]))}, and are NaN"
            )

    def compute_means(self, term: Term) -> HostArray:
        """Return the weighted means of the three shear sums, by (sum, jackknife sample, bin)."""
        sums = np.moveaxis(self._sums[term], -1, 0)
        return divide_or_nan(sums[1:], sums[0])

    def compute_pair_fractions(self, term: Term) -> HostArray:
        """Return the sums over the product of the total weights, by (jackknife sample, bin)."""
        first, second = (
            build_jackknife_stack(np.bincount(points.regions, points.weights, self._region_count))
            for points in (self._points[name] for name in term)
        )
        return divide_or_nan(self._sums[term][..., 0], (first * second)[:, None])


def _resolve_randoms(randoms: Catalog | Footprint, *samples: Catalog) -> Catalog:
    if isinstance(randoms, Footprint):
        return draw_footprint_randoms(randoms, samples)
    return randoms


def angular_correlation(
    sample: Catalog,
    edges: Any,
    *,
    randoms: Catalog | Footprint,
    other: Catalog | None = None,
    other_randoms: Catalog | Footprint | None = None,
    weights: str | None = None,
    jackknife: int = 0,
    region_sample: Catalog | None = None,
    exact: bool | None = None,
    backend: str | Backend = "auto",
) -> AngularCorrelation:
    """Measure w(θ) of `sample`, or its cross-correlation with `other`, as Landy and Szalay do.

    The catalogues need ``ra`` and ``dec``, and `edges` are great-circle angles in degrees.
    `randoms` is a catalogue, or a footprint to draw them in. They apply to `other` too, unless it
    has `other_randoms`. `weights` names a column; a catalogue without it has weights of 1.

    `jackknife` is the number of regions, or 0 for no errors. They are patches with equal numbers of
    randoms, or of the rows of `region_sample`: pass the same one to statistics whose joint
    covariance you need. If `exact` is true, every pair is summed. If it is false, wide bins sum
    pairs of pixels of at most 1/20 of their angle. By default they do so only if exact sums would
    take minutes. `backend` is ``"auto"``, ``"cpu"`` or ``"gpu"``.
    """
    if other is None and other_randoms is not None:
        raise InputError("other_randoms needs other")
    catalogs = {"sample": sample} if other is None else {"sample": sample, "other": other}
    covered = catalogs.values() if other_randoms is None else [sample]
    catalogs["randoms"] = _resolve_randoms(randoms, *covered)
    if other is not None and other_randoms is not None:
        catalogs["other_randoms"] = _resolve_randoms(other_randoms, other)
    data = "sample" if other is None else "other"
    random = "randoms" if other_randoms is None else "other_randoms"
    terms = [("sample", data), ("sample", random), (data, "randoms"), ("randoms", random)]
    region_sample = catalogs["randoms"] if region_sample is None else region_sample
    result = _Measurement(
        catalogs, terms, edges, {}, region_sample, weights, jackknife, exact, backend
    )
    if other is None and len(sample) < 2:
        raise InputError("a correlation function needs at least 2 points")
    dd, dr, rd, rr = map(result.compute_pair_fractions, terms)
    return AngularCorrelation(*result.fields, Estimate(divide_or_nan(dd - dr - rd + rr, rr)))


def tangential_shear(
    lenses: Catalog,
    sources: Catalog,
    edges: Any,
    *,
    shear: str | None = None,
    randoms: Catalog | Footprint | None = None,
    weights: str | None = None,
    jackknife: int = 0,
    region_sample: Catalog | None = None,
    exact: bool | None = None,
    backend: str | Backend = "auto",
) -> TangentialShear:
    """Measure the mean tangential and cross shear of `sources` around `lenses`.

    `shear` is ``"shear"`` (the default, if the columns exist), ``"ellipticity"``, ``"reduced"``,
    ``"intrinsic"``, or two expressions such as ``"g1,-g2"``, with TreeCorr's signs. With `randoms`
    for the lenses, the signal around them is subtracted. The jackknife regions divide the sources.
    The other arguments are as in `angular_correlation`.
    """
    catalogs, terms = {"lenses": lenses, "sources": sources}, [("lenses", "sources")]
    if randoms is not None:
        catalogs["randoms"] = _resolve_randoms(randoms, lenses)
        terms.append(("randoms", "sources"))
    region_sample = sources if region_sample is None else region_sample
    result = _Measurement(
        catalogs,
        terms,
        edges,
        {"sources": shear},
        region_sample,
        weights,
        jackknife,
        exact,
        backend,
    )
    signal, *backgrounds = map(result.compute_means, terms)
    tangential, cross, _ = signal - sum(backgrounds)
    return TangentialShear(*result.fields, Estimate(tangential), Estimate(cross))


def shear_correlation(
    sample: Catalog,
    edges: Any,
    *,
    other: Catalog | None = None,
    shear: str | None = None,
    weights: str | None = None,
    jackknife: int = 0,
    region_sample: Catalog | None = None,
    exact: bool | None = None,
    backend: str | Backend = "auto",
) -> ShearCorrelation:
    """Measure ξ₊ and ξ₋ of `sample`, or its cross-correlation with `other`.

    The jackknife regions divide `sample`. The other arguments are as in `tangential_shear`.
    """
    catalogs = {"sample": sample} if other is None else {"sample": sample, "other": other}
    term, shears = ("sample", list(catalogs)[-1]), dict.fromkeys(catalogs, shear)
    region_sample = sample if region_sample is None else region_sample
    result = _Measurement(
        catalogs, [term], edges, shears, region_sample, weights, jackknife, exact, backend
    )
    tangential, cross, mixed = result.compute_means(term)
    estimates = map(Estimate, (tangential + cross, tangential - cross, mixed / 2))
    return ShearCorrelation(*result.fields, *estimates)
