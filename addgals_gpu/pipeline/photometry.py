"""The public functions that assign SEDs and shapes, compute magnitudes and fit the colours."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from addgals_gpu import defaults
from addgals_gpu.backend import Array, Backend, get_backend
from addgals_gpu.catalog import Catalog
from addgals_gpu.errors import InputError
from addgals_gpu.io.hint_validation import require_hints_used
from addgals_gpu.io.hints import NO_HINTS, Hints, parse_cosmology
from addgals_gpu.io.observations import read_clustering
from addgals_gpu.io.photometry import build_bands, get_filter
from addgals_gpu.photometry.bands import Bands, Photometer
from addgals_gpu.photometry.calculator import compute_magnitudes
from addgals_gpu.photometry.colour_fit import fit_colour_parameters
from addgals_gpu.pipeline.stages import open_input_galaxies, read_catalog_halos
from addgals_gpu.simulation import Halos
from addgals_gpu.stages.driver import apply_stages
from addgals_gpu.stages.observe import ObservationStage, to_list
from addgals_gpu.stages.seds import AUTO, SedStage
from addgals_gpu.stages.shapes import ShapeStage


def assign_seds(
    galaxies: Any,
    halos: Halos | Sequence[Halos],
    *,
    population: Any = None,
    training_set: Any = None,
    m_cut: float | None = None,
    r_corr: Any = None,
    red_evolution: Any = AUTO,
    seed: int = defaults.SEED,
    hints: Hints = NO_HINTS,
    backend: str | Backend = "auto",
) -> Catalog:
    """Return the `galaxies` with ``sed_coeffs``, the rest-frame ``g_r``, and ``r_halo``.

    `galaxies` is a catalogue, or any table or file with positions and ``mag_r``; `hints` supply
    what it does not declare. Joined lightcones require a list of `halos`, one for each.

    SEDs come from a `population`, which evolves: the built-in one, or one from `fit_population`.
    A `training_set`, a table of kcorrect coefficients or of fluxes, replaces it. `red_evolution` is
    pairs of a redshift and a factor on that set's red fraction, or None for no evolution. Given
    without a `training_set`, it selects the local SEDs of SDSS.

    The probability of being red rises smoothly with the mass and proximity of hosts. With `m_cut`
    or `r_corr`, colour is instead matched to the distance to the nearest host above `m_cut` (7e12
    Msun/h). `r_corr` is that rank correlation: a number, or pairs of a magnitude and the value
    there. One `seed` gives the same SEDs on every `backend`.
    """
    with require_hints_used(hints):
        stage = SedStage.from_options(
            training_set, m_cut, r_corr, red_evolution, seed, hints, population
        )
        catalog = open_input_galaxies(galaxies, hints, reads_halos=False)
    halo_lists: Any = list(halos) if isinstance(halos, list | tuple) and halos else [halos]
    return apply_stages([stage], catalog, get_backend(backend), halo_lists).collect()


def assign_shapes(
    galaxies: Any,
    *,
    seed: int = defaults.SEED,
    hints: Hints = NO_HINTS,
    backend: str | Backend = "auto",
) -> Catalog:
    """Return `galaxies`, which have SEDs, with sizes, ellipticities and ``sersic_index``.

    ``size_true``, ``e1_true`` and ``e2_true`` are intrinsic. ``size``, ``e1`` and ``e2`` are lensed
    if `galaxies` has the lensing columns. `hints` supply what `galaxies` does not declare. One
    `seed` gives the same shapes on every `backend`.
    """
    with require_hints_used(hints):
        catalog = open_input_galaxies(galaxies, hints, reads_halos=False)
    return apply_stages([ShapeStage(seed)], catalog, get_backend(backend)).collect()


def observe(
    galaxies: Any,
    surveys: Any = (),
    *,
    bands: Any = (),
    band_shift: float | None = None,
    limits: Any = (),
    depth_maps: Any = (),
    redshift: float | None = None,
    seed: int = defaults.SEED,
    incomplete: bool = False,
    no_evolution: bool = False,
    fibre_diameter: float | None = None,
    hints: Hints = NO_HINTS,
    backend: str | Backend = "auto",
) -> Catalog:
    """Return `galaxies`, which have SEDs, with true and noisy photometry in the `surveys`' bands.

    A survey is a built-in name or a YAML file. Further `bands` get no noise. `band_shift` adds
    absolute magnitudes, in the bands shifted to that redshift. `depth_maps` names a HEALPix file of
    10 sigma depths by band. One `seed` gives the same noise on every `backend`.

    `limits` like ``{"r": 24}`` select the galaxies that are observed to be brighter. They are
    rejected if the catalogue is too shallow for them, unless the result may be `incomplete`.

    A snapshot is observed at its own redshift. At another `redshift`, its galaxies get that
    redshift's ``mag_r``, ``g_r`` and ``sed_coeffs``, and retain their positions. With
    `no_evolution`, only the distance and the k-corrections change. `hints` supply what `galaxies`
    does not declare.

    A column ``magnification`` brightens the galaxies. If they have sizes, their noise depends on
    them, and each band gets a magnitude within `fibre_diameter`, by default 1.5 arcsec.
    """
    options = surveys, bands, band_shift, limits, depth_maps, redshift, incomplete, seed
    stage = ObservationStage.from_options(*options, no_evolution, fibre_diameter)
    with require_hints_used(hints):
        catalog = open_input_galaxies(galaxies, hints, reads_halos=False)
    return apply_stages([stage], catalog, get_backend(backend)).collect()


def _load_bands(names: Any) -> Bands:
    if not (filters := list(map(get_filter, to_list(names)))):
        raise InputError("name at least one band")
    return build_bands(filters)


def apparent_magnitudes(
    sed_coeffs: Any, bands: Any, redshift: Any, cosmology: Any, *, backend: str | Backend = "auto"
) -> Array:
    """Return the AB magnitudes of `sed_coeffs` without noise, of shape (galaxies, bands).

    Each of the `bands` is a survey's (``"des_dr2_r"``), a filter of speclite or sedpy, or a file.
    `redshift` is one value or one per galaxy, and `cosmology` converts it to a distance. The result
    is on the device of `sed_coeffs`, whichever `backend` computes it.
    """
    backend = get_backend(backend)
    photometer = Photometer.from_cosmology(_load_bands(bands), parse_cosmology(cosmology), backend)
    redshift = float("nan") if redshift is None else redshift  # so that it is rejected
    return compute_magnitudes(photometer, sed_coeffs, redshift, backend)


def absolute_magnitudes(
    sed_coeffs: Any, bands: Any, *, band_shift: float = 0.0, backend: str | Backend = "auto"
) -> Array:
    """Return M - 5 log h of `sed_coeffs`, of shape (galaxies, bands).

    The `bands` are shifted to the redshift `band_shift`. They and `backend` are as for
    `apparent_magnitudes`.
    """
    backend = get_backend(backend)
    photometer = Photometer.from_band_shift(_load_bands(bands), band_shift, backend)
    return compute_magnitudes(photometer, sed_coeffs, None, backend)


def fit_colours(
    galaxies: Any,
    halos: Halos | Path,
    observed: Any,
    *,
    training_set: Any = None,
    seed: int = defaults.SEED,
    hints: Hints = NO_HINTS,
    backend: str | Backend = "auto",
) -> Catalog:
    """Return a grid of ``m_cut`` and ``r_corr`` with its ``chi2``, best first.

    `galaxies` and `halos`, which may be a `Path`, are those of a periodic box. The fit compares w_p
    of red and of blue galaxies, each over that of all, from 0.3 to 11 Mpc/h. `observed` is a table
    of colour (all, red or blue), mr_bright, mr_faint, rp, wp and wp_err. The other parameters are
    those of `assign_seds`. ``.tables["by_magnitude"]`` is the best fit with one r_corr per bin.
    """
    with require_hints_used(hints):
        catalog = open_input_galaxies(galaxies, hints, reads_halos=isinstance(halos, Path))
        if isinstance(halos, Path):
            halos = read_catalog_halos(catalog.schema, halos, hints)
        config = SedStage.from_options(training_set, seed=seed, hints=hints).config
    bins, schema = read_clustering(observed), catalog.schema
    if columns := [
        name for name in ("position", "mag_r", "central", "halo_mass") if name in schema
    ]:
        catalog = catalog._replace(schema=schema[columns])
    return fit_colour_parameters(catalog.collect(), halos, bins, config, get_backend(backend))
