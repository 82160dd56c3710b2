"""The randoms of a survey's sample: their positions, and checks that they match the sample."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from addgals_gpu import defaults
from addgals_gpu.arrays import validate_number
from addgals_gpu.backend import HostArray
from addgals_gpu.catalog import Catalog, concatenate_chunks, get_cosmology, require_column
from addgals_gpu.errors import InputError
from addgals_gpu.sky.coordinates import compute_radii, compute_unit_vectors, positions_to_pixels
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.sky.footprints import Footprint
from addgals_gpu.sky.randoms import REDSHIFT_COLUMNS, assign_redshifts, iter_random_angles
from addgals_gpu.stats.samples import (
    add_sky_positions,
    has_sky_columns,
    require_angles,
    validate_angles,
)
from addgals_gpu.stats.selection import Expression

_MIN_ROWS_TO_COMPARE = 100
_MAX_UNCOVERED_FRACTION = 0.25
_SIZE_RATIO_RANGE = 1 / 3, 30  # of the randoms to the sample, which a selection can shrink
_MAX_DEPTH_RATIO = 1.2
_MAX_OUTSIDE_FRACTION = 0.01  # of a sample, outside its footprint
_RANDOM_COUNT_RANGE = 100_000, 5_000_000  # by default; but there are at least 2 for each galaxy
_MAX_RANDOM_COUNT = 200_000_000
_SEED = 1 << 62  # not that of a catalogue of randoms, which may itself be the sample
_GEOMETRY_COLUMNS = {"ra", "dec", "ra_true", "dec_true", "position"}

_log = logging.getLogger(__name__)


def _thin_positions(catalog: Catalog) -> HostArray:
    return require_column(catalog, "position")[:: 1 + len(catalog) // 50_000]


def _thin_directions(catalog: Catalog) -> HostArray:
    rows = catalog[:: 1 + len(catalog) // 50_000]
    if not has_sky_columns(rows):
        return require_column(rows, "position")
    return compute_unit_vectors(*require_angles(rows, "the sample"))


def _ensure_redshifts(sample: Catalog, name: str) -> Catalog:
    """Return `sample` if it has the column `name`, or else the redshifts of its positions."""
    if name in sample:
        return sample
    table = get_distance_table(get_cosmology(sample))
    redshift = table.compute_redshift(compute_radii(require_column(sample, "position")))
    return replace(sample, columns={name: redshift})


def uses_sample_redshifts(randoms: Catalog) -> bool:
    """Return whether `randoms` take the sample's n(z): this program's, or angles alone."""
    has_redshifts = "redshift" in randoms or "redshift_obs" in randoms
    is_native = randoms.attrs.get("kind") == "randoms"
    return (
        has_sky_columns(randoms) and "position" not in randoms and (is_native or not has_redshifts)
    )


def add_random_positions(
    randoms: Catalog, sample: Catalog, weights: str | None, *, redshift_space: bool
) -> Catalog:
    """Return `randoms` with positions for measuring `sample`, whose positions are final.

    If `uses_sample_redshifts`, they get the sample's smooth n(z), weighted by the column `weights`
    if only the sample has it. Other randoms keep their positions or redshifts.
    """
    name = "redshift_obs" if redshift_space else "redshift"
    if uses_sample_redshifts(randoms):
        if "box_size" in sample.attrs and "redshift" not in sample:
            raise InputError(f"{randoms.source} is on the sky, but {sample.source} is a box")
        validate_angles(randoms)
        is_weighted = weights in sample.columns and weights not in randoms.columns
        sample_weights = require_column(sample, weights) if weights and is_weighted else None
        _log.info("The randoms take a smooth fit to the n(z) of %s", sample.source)
        randoms = assign_redshifts(randoms, _ensure_redshifts(sample, name), sample_weights)
    elif "position" in randoms and not (redshift_space and has_sky_columns(randoms, name)):
        return randoms
    elif name not in randoms:  # a single redshift column applies to both spaces
        name = "redshift" if "redshift" in randoms else "redshift_obs"
    return add_sky_positions(randoms, name, sample, allows_blueshift=redshift_space)


def validate_sky_coverage(randoms: Catalog, sample: Catalog) -> None:
    """Reject `randoms` and a `sample` of which either covers much sky that the other does not."""
    nside = 1 << 14
    pixels = [positions_to_pixels(_thin_directions(c), nside) for c in (randoms, sample)]
    while any(len(p) < _MIN_ROWS_TO_COMPARE * len(np.unique(p)) for p in pixels):
        if nside == 1:
            return
        pixels, nside = [p // 4 for p in pixels], nside // 2
    for index, (first, second) in enumerate([(randoms, sample), (sample, randoms)]):
        fraction = 1 - np.isin(pixels[index], pixels[1 - index]).mean()
        if fraction > _MAX_UNCOVERED_FRACTION:
            raise InputError(
                f"{fraction:.0%} of the rows of {first.source} lie where {second.source} has none; "
                "the sample and its randoms must cover the same part of the sky"
            )


def validate_randoms(randoms: Catalog, sample: Catalog, parent: Catalog) -> None:
    """Reject a user's randoms that cannot be those of `sample`, a selection from `parent`."""
    if min(len(randoms), len(sample)) < _MIN_ROWS_TO_COMPARE:
        return
    positions = [_thin_positions(catalog) for catalog in (randoms, sample, parent)]
    random_size, sample_size = (np.linalg.norm(np.ptp(p, axis=0)) for p in positions[:2])
    if not _SIZE_RATIO_RANGE[0] * sample_size <= random_size <= _SIZE_RATIO_RANGE[1] * sample_size:
        raise InputError(
            f"{randoms.source} spans {random_size:.4g} Mpc/h, but {sample.source} spans "
            f"{sample_size:.4g}: they differ in unit or in volume"
        )
    if "box_size" in sample.attrs:
        return
    depths = np.array([np.median(np.linalg.norm(p, axis=1)) for p in positions]).clip(1e-30)
    sample_offset, parent_offset = np.abs(np.log(depths[1:] / depths[0]))
    if sample_offset > np.log(_MAX_DEPTH_RATIO):
        message = (
            f"the median distance is {depths[0]:.4g} Mpc/h in {randoms.source}, but "
            f"{depths[1]:.4g} in the sample; pass randoms with the sample's n(z), or with only "
            "ra and dec, which get a fit to it"
        )
        if parent_offset < sample_offset / 2:
            raise InputError(f"the randoms are those of the catalogue before selection: {message}")
        _log.warning(message)


def list_geometry_terms(terms: Iterable[Expression]) -> list[Expression]:
    """Return those of the selection's `terms` that cut the area or the volume of a sample."""
    return [term for term in terms if {name.lower() for name in term.names} & _GEOMETRY_COLUMNS]


def cut_randoms(randoms: Catalog, terms: Collection[Expression]) -> Catalog:
    """Apply to `randoms` the `terms` of a selection that cut its area, volume or own redshifts."""
    cuts = list_geometry_terms(terms)
    for term in cuts:
        if not term.uses_only(usable := sorted(_GEOMETRY_COLUMNS & {*randoms})):
            raise InputError(
                f"the condition {term.text} changes the sample's area or volume, so it must apply "
                f"to the randoms too, and may use only {' and '.join(usable)}"
            )
    if not uses_sample_redshifts(randoms):
        cuts += [term for term in terms if term.uses_only({*REDSHIFT_COLUMNS} & {*randoms})]
    if not cuts:
        return randoms
    return randoms[np.all([term.compute_mask(randoms) for term in cuts], axis=0)]


def draw_footprint_randoms(
    footprint: Footprint,
    samples: Collection[Catalog],
    terms: Collection[Expression] = (),
    ratio: float | None = None,
) -> Catalog:
    """Return angles in `footprint` for `samples`, which the selection's `terms` have cut.

    There are about `ratio` for each row of the largest sample. The default is within limits.
    """
    for sample in samples:
        require_angles(sample, "the sample")
        if (
            fraction := 1 - footprint.contains(_thin_directions(sample)).mean()
        ) > _MAX_OUTSIDE_FRACTION:
            raise InputError(
                f"{fraction:.0%} of the rows of {sample.source} lie outside the footprint "
                f"{footprint}"
            )
    row_count = max(map(len, samples))
    if ratio is None:
        count = max(np.clip(defaults.RANDOM_RATIO * row_count, *_RANDOM_COUNT_RANGE), 2 * row_count)
    else:
        count = validate_number(ratio, "the ratio of randoms", positive=True) * row_count
    if list_geometry_terms(terms):
        trial = next(iter_random_angles(footprint, _RANDOM_COUNT_RANGE[0], _SEED))
        count *= len(trial) / max(len(cut_randoms(trial, terms)), 1)
    if count > _MAX_RANDOM_COUNT:
        raise InputError(
            f"{count:,.0f} randoms would be drawn in the footprint, but the limit is "
            f"{_MAX_RANDOM_COUNT:,}; lower --random-ratio, or pass a smaller --footprint"
        )
    chunks = iter_random_angles(footprint, max(round(count), 2), _SEED)
    columns = concatenate_chunks(cut_randoms(chunk, terms).columns for chunk in chunks)
    randoms = Catalog(columns, {"kind": "randoms"}, files=(Path(f"the footprint {footprint}"),))
    for sample in samples:
        validate_sky_coverage(randoms, sample)
    return replace(randoms, files=())
