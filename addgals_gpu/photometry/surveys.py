"""Surveys: their bands and depths (Wechsler et al., Table 2), and their noise (eqs. 12 to 16)."""

import math
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from addgals_gpu.backend import Array, HostArray, get_array_module
from addgals_gpu.errors import InputError
from addgals_gpu.photometry.bands import ZERO_POINT, to_flux

COUNTS_AT_LIMIT = 2000
"""The default of f_lim t_eff where t_eff is unpublished: about that of the DES forecast."""

DEFAULT_SCATTER = 0.2
"""The default of Sigma_int where it is unpublished: that of the DES forecast."""

DEFAULT_SEEING = 1.0
"""The FWHM in arcsec where none is given: that of the fibre magnitudes of DESI's imaging."""

NOISE_COLUMNS = {
    "flux": ("nanomaggy", "Observed flux in {}, which may be negative; NaN outside a depth map"),
    "flux_err": ("nanomaggy", "Standard deviation of the flux in {}"),
    "mag": ("mag", "Observed AB magnitude in {}, or NaN where the flux is not positive"),
    "mag_err": ("mag", "Its standard deviation in {}, or NaN"),
}
"""The unit and description of each column of a survey's band, by the prefix of its name."""


class DepthMap(NamedTuple):
    """10 sigma `limits` in ascending NEST `pixels`. Other pixels are not observed."""

    nside: int
    pixels: HostArray
    limits: HostArray
    file: Path

    def get_limits(self, ra: HostArray, dec: HostArray) -> HostArray:
        """Return the limit at each `ra` and `dec`, or NaN outside the map."""
        from addgals_gpu.sky.coordinates import angles_to_pixels  # a box requires no HEALPix

        query_pixels = angles_to_pixels(ra, dec, self.nside)
        rows = np.searchsorted(self.pixels, query_pixels).clip(max=len(self.pixels) - 1)
        return np.where(self.pixels[rows] == query_pixels, self.limits[rows], np.nan)

    def create_coverage_error(self, galaxies: str) -> InputError:
        """Return the error for a limit that would leave holes in the footprint of `galaxies`."""
        return InputError(
            f"{self.file} does not cover {galaxies}, so the limit would leave holes that its area "
            "and randoms do not reflect; populate with that map as the --footprint"
        )


class Band(NamedTuple):
    """One band of a survey."""

    name: str
    filter: str | Path
    limit: float  # the AB magnitude of a signal-to-noise of 10
    t_eff: float
    scatter: float  # Sigma_int
    depth_map: DepthMap | None = None
    seeing: float = DEFAULT_SEEING  # the FWHM of a point source, in arcsec
    source_size: float = 0.0  # the half-light radius in arcsec of the round disc that has `limit`

    @classmethod
    def from_limit(
        cls,
        name: str,
        filter: str | Path,
        limit: float,
        t_eff: float | None = None,
        scatter: float | None = None,
        depth_map: DepthMap | None = None,
        seeing: float = DEFAULT_SEEING,
        source_size: float = 0.0,
    ) -> "Band":
        """Return a validated band, with defaults for `t_eff` and `scatter`."""
        if not 5 < limit < 40:
            raise InputError(f"the limit of {name} must be a magnitude such as 24, not {limit:g}")
        t_eff = COUNTS_AT_LIMIT / to_flux(limit) if t_eff is None else t_eff
        if not 100 <= (counts := to_flux(limit) * t_eff) < 1e12:
            raise InputError(
                f"the band {name} collects {counts:.3g} counts at its limit, but a signal-to-noise "
                f"of 10 needs 100 to 1e12; its t_eff must be {100 / to_flux(limit):.4g} at least"
            )
        if not 0 <= (scatter := DEFAULT_SCATTER if scatter is None else scatter) <= 2:
            raise InputError(f"the scatter of {name} must lie between 0 and 2, not at {scatter:g}")
        for key, value, minimum in ("seeing", seeing, 0.02), ("source_size", source_size, 0):
            if not minimum <= value <= 60:
                raise InputError(
                    f"the {key} of {name} must lie between {minimum:g} and 60 arcsec, not {value:g}"
                )
        return cls(name, filter, limit, t_eff, scatter, depth_map, seeing, source_size)

    @property
    def sky_flux(self) -> float:
        """f_sky of eq. 14, in nanomaggies."""
        return to_flux(self.limit) ** 2 * self.t_eff / 100 - to_flux(self.limit)


class Survey(NamedTuple):
    """A survey, whose bands are named ``<survey>_<band>`` in a catalogue."""

    name: str
    bands: tuple[Band, ...]
    source: str = ""  # of the depths
    files: tuple[Path, ...] = ()

    def get_bands_by_name(self) -> dict[str, Band]:
        """Return the bands by their names in a catalogue."""
        return {to_column_name(f"{self.name}_{band.name}"): band for band in self.bands}


def compute_median_error(
    band: Band, flux: Array, depth: Array | None = None, area: Array | float = 1.0
) -> Array:
    """Return the median error of a true `flux` in `band`, in nanomaggies.

    A depth map's 10 sigma `depth` changes the exposure under the same sky, by eq. 14. `area` is
    the source's noise area, over that of the source that the band's limit refers to.
    """
    xp, sky = get_array_module(flux), np.float32(band.sky_flux)
    if depth is None:
        return xp.sqrt((flux + sky * area) * np.float32(1 / band.t_eff))
    limit_flux = xp.exp((depth - np.float32(ZERO_POINT)) * np.float32(-0.4 * math.log(10)))
    return limit_flux * np.float32(0.1) * xp.sqrt((flux + sky * area) / (limit_flux + sky))


def to_column_name(text: str) -> str:
    """Return `text` in lower-case ASCII letters, digits and underscores.

    Accents are dropped, Greek letters are spelled out, and other letters become their code points.
    """
    ascii_text = "".join(map(_transliterate, unicodedata.normalize("NFKD", text).casefold()))
    return re.sub(r"[^a-z0-9]+", "_", ascii_text).strip("_")


def _transliterate(character: str) -> str:
    if character.isascii() or not character.isalnum():
        return "" if unicodedata.combining(character) else character
    greek = re.fullmatch(r"GREEK SMALL LETTER (\w+)", unicodedata.name(character, ""))
    return greek[1].lower() if greek else f"u{ord(character):x}"


def _define_survey(
    name: str,
    filters: str,
    bands: str,
    source: str,
    limits: Sequence[float],
    t_eff: Sequence[float] | None = None,
    scatter: Sequence[float] | None = None,
) -> Survey:
    unpublished = [None] * len(limits)
    rows: Any = zip(
        bands.split(), limits, t_eff or unpublished, scatter or unpublished, strict=True
    )
    seeings = np.broadcast_to(_SEEINGS[name.partition("-")[0]], len(limits)).tolist()
    source_size = _GALAXY_SIZE if source.startswith("galaxies") else 0.0
    survey_bands = (
        Band.from_limit(band, filters.format(band), *row)._replace(
            seeing=seeing, source_size=source_size
        )
        for (band, *row), seeing in zip(rows, seeings, strict=True)
    )
    return Survey(name, tuple(survey_bands), source)


def _convert_five_sigma(*limits: float, exposure_fraction: float = 1.0) -> list[float]:
    """Return sky-limited 10 sigma depths from 5 sigma `limits`, for a fraction of the exposure."""
    offset = 2.5 * math.log10(math.sqrt(exposure_fraction) / 2)
    return [round(limit + offset, 2) for limit in limits]


_TABLE = "galaxies; Wechsler et al., Table 2"
_SCRIPT = "galaxies; the error script of Wechsler et al."
_SDSS, _DES = ("sdss_{}0", "u g r i z"), ("decamDR1-{}", "g r i z Y")
_VISTA, _LSST = "vista_vircam_{}", ("lsst2023-{}", "u g r i z y")
_LSST_DESIGN = 26.1, 27.4, 27.5, 26.8, 26.1, 24.9  # 5 sigma, after ten years
_WISE_VEGA_TO_AB = 2.699, 3.339  # the WISE Explanatory Supplement
_GALAXY_SIZE = 0.45  # arcsec: the disc of the Legacy Surveys' depths for galaxies
_SEEINGS: dict[str, Any] = {
    "des": (1.11, 0.95, 0.88, 0.83, 0.90),  # Abbott et al. 2021
    "lsst": (0.92, 0.87, 0.83, 0.80, 0.78, 0.76),  # Ivezić et al. 2019, via photerr
    "euclid": (0.13, 0.33, 0.35, 0.35),  # Mellier et al. 2024, via photerr
    "roman": (0.09, 0.11, 0.13),  # this and the others are rounded, typical values
    **dict.fromkeys(("sdss", "stripe82"), (1.5, 1.4, 1.3, 1.3, 1.3)),
    **{"vhs": 1.0, "viking": 0.9, "video": 0.8, "wise": (6.1, 6.4)},
}

# Table 2 labels every limit as 10 sigma AB, but those of VIDEO are 5 sigma, those of WISE are Vega
# magnitudes, and those of LSST's first year are deeper than its design.
# fmt: off
_BUILT_IN = (
    _define_survey("des-dr2", *_DES, _TABLE, [24.07, 23.82, 23.11, 22.28, 20.79]),
    _define_survey("des-y5", *_DES, f"{_SCRIPT}, five-year forecast",
            [24.956, 24.453, 23.751, 23.249, 21.459], [14467, 12471, 6296, 5362, 728]),
    _define_survey("sdss-dr8", *_SDSS, _SCRIPT, [20.425, 21.749, 21.239, 20.769, 19.344],
            [21, 159, 126, 99, 15], [0.284, 0.241, 0.229, 0.251, 0.264]),
    _define_survey("stripe82", *_SDSS, _SCRIPT, [22.070, 23.432, 23.095, 22.649, 21.160],
            [99, 1172, 1028, 665, 138], [0.280, 0.229, 0.202, 0.204, 0.246]),
    _define_survey("vhs", _VISTA, "J H Ks", _SCRIPT, [20.141, 19.732, 19.478],
            [36, 31, 23], [0.097, 0.059, 0.069]),
    _define_survey("viking", _VISTA, "Z Y J H Ks", _SCRIPT,
            [21.643, 20.915, 20.768, 20.243, 20.227],
            [622, 246, 383, 238, 213], [0.034, 0.048, 0.052, 0.040, 0.066]),
    _define_survey("video", _VISTA, "Z Y J H Ks",
            "2 arcsec apertures; Jarvis et al. 2013, from 5 sigma",
            _convert_five_sigma(25.7, 24.5, 24.4, 24.1, 23.8)),
    _define_survey("wise", "wise2010-{}", "W1 W2", f"{_TABLE}, from Vega magnitudes",
            np.add([17.1, 15.7], _WISE_VEGA_TO_AB).round(3).tolist()),
    _define_survey("lsst-y1", *_LSST, "point sources; a tenth of the exposure of lsst-y10",
            _convert_five_sigma(*_LSST_DESIGN, exposure_fraction=0.1)),
    _define_survey("lsst-y10", *_LSST,
            "point sources; the design of Ivezić et al. 2019, from 5 sigma",
            _convert_five_sigma(*_LSST_DESIGN)),
    _define_survey("euclid", "Euclid-{}", "VIS Y J H",
            "point sources in the Wide Survey; Scaramella et al. 2022 via photerr, from 5 sigma",
            _convert_five_sigma(26.2, 24.3, 24.5, 24.4)),
    _define_survey("roman", "roman_wfi_{}", "f106 f129 f158",
            "point sources in the medium tier; the ROTAC report via photerr, from 5 sigma",
            _convert_five_sigma(26.5, 26.4, 26.4)),
)
# fmt: on

SURVEYS = {survey.name: survey for survey in _BUILT_IN}
SURVEY_BANDS = {name: band for s in _BUILT_IN for name, band in s.get_bands_by_name().items()}
_ALIASES = {"des": "des-dr2", "sdss": "sdss-dr8", "sdssstripe82": "stripe82", "lsst1": "lsst-y1"}


def find_built_in_survey(name: str) -> Survey | None:
    """Return the survey `name`, ignoring letter case and punctuation, or None."""
    names = {to_column_name(known).replace("_", ""): known for known in SURVEYS} | _ALIASES
    return SURVEYS.get(names.get(to_column_name(name).replace("_", ""), ""))
