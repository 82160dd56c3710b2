"""zCOSMOS's photometry, a mock that matches it, and the peers' photometric redshifts."""

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml
from astropy.table import Table
from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor
from sklearn.neighbors import KNeighborsRegressor

import addgals_gpu as ag
from addgals_gpu.backend import HostArray
from addgals_gpu.photometry.bands import ZERO_POINT
from bench.survey_mocks import SurveyMocks

FILTERS = {
    **{"fuv": "FUV_galex", "nuv": "NUV_galex", "u": "u_megacam", "b": "B_subaru", "g": "g_subaru"},
    **{"v": "V_subaru", "r": "r_subaru", "i": "i_subaru", "ic": "i_megacam", "z": "z_subaru"},
    **{"j": "J_wfcam", "k": "Ks_wircam"},
}
BPZ_BANDS = "u b g v r i z".split()

_I_BAND, _MAGNITUDE_LIMIT, _MAX_REDSHIFT = list(FILTERS).index("i"), 22.5, 1.2
_BPZ_ERROR_FLOOR = 0.02  # of the flux


class Sample(NamedTuple):
    """Fluxes and errors (galaxies, bands) in nanomaggies, NaN where missing, and true redshifts."""

    flux: HostArray
    flux_err: HostArray
    redshift: HostArray

    def select_rows(self, rows: HostArray | slice) -> "Sample":
        """Return the galaxies `rows`."""
        return Sample(*(values[rows] for values in self))

    def select_bands(self, bands: list[int]) -> "Sample":
        """Return the columns `bands`."""
        return Sample(self.flux[:, bands], self.flux_err[:, bands], self.redshift)


def read_zcosmos(data: Path) -> Sample:
    """Return the galaxies with secure redshifts, with aperture fluxes scaled to total ones."""
    table = Table.read(data / "zcosmos/zcosmos_bright20k.csv.gz", format="ascii.csv").filled(-99)
    is_galaxy = (table["zpec"] > 0.002) & (table["zpec"] < _MAX_REDSHIFT)
    table = table[is_galaxy & (table["cc"] >= 3) & (table["cc"] < 5) & (table["i_photzi25"] > 0)]
    magnitudes, errors = (
        np.column_stack([table[f"{prefix}{band}_photzi25"] for band in FILTERS])
        for prefix in ("", "e")
    )
    magnitudes[(magnitudes < 0) | (magnitudes > 50) | (errors <= 0)] = np.nan
    magnitudes += np.array(table["mag_sel"] - table["i_photzi25"])[:, None]
    flux = 10 ** (-0.4 * (magnitudes - ZERO_POINT))
    return Sample(flux, flux * errors * 0.4 * np.log(10), np.array(table["zpec"]))


def _fit_depth(flux: HostArray, flux_err: HostArray) -> dict[str, float]:
    """Fit variance = (flux + sky) / t_eff to the medians of the faint and the bright half."""
    rows = np.argsort(flux)[: np.isfinite(flux).sum()]
    halves = [
        np.median([flux[half], flux_err[half] ** 2], axis=1) for half in np.array_split(rows, 2)
    ]
    (faint_flux, faint_variance), (bright_flux, bright_variance) = halves
    slope = (bright_variance - faint_variance) / (bright_flux - faint_flux)
    slope = float(np.clip(slope, 1e-9, 0.99 * faint_variance / faint_flux))
    sky_variance = faint_variance - slope * faint_flux
    limit_flux = 50 * slope + np.sqrt((50 * slope) ** 2 + 100 * sky_variance)
    return {"limit": float(ZERO_POINT - 2.5 * np.log10(limit_flux)), "t_eff": 1 / slope}


class _BrightMocks(SurveyMocks):
    def populate_field(self) -> ag.Catalog:
        """Return 0.9 deg² with SEDs, deep enough for zCOSMOS's limit."""
        sky = {"footprint": "ra=20:24,dec=25:25.25", "apparent_limit": 24.5}
        return self._run_survey("bright", _MAX_REDSHIFT, ["sdss_i0"], **sky)


def create_matching_mock(real: Sample, data: Path, directory: Path) -> Sample:
    """Return as many mock galaxies as `real` has, with its filters, depths and magnitude limit."""
    bands = {}
    for index, (band, name) in enumerate(FILTERS.items()):
        curve = np.loadtxt(data / f"zcosmos/filters/{name}.res")
        np.savetxt(directory / f"{name}.txt", curve * [0.1, 1], header="wavelength[nm] response")
        depth = _fit_depth(real.flux[:, index], real.flux_err[:, index])
        bands[band] = {"filter": f"{name}.txt", **depth}
    (survey := directory / "cosmos.yaml").write_text(yaml.safe_dump({"bands": bands}))
    galaxies = _BrightMocks(data, directory).populate_field()
    galaxies = galaxies[["id", "mag_r", "redshift", "sed_coeffs"]]  # the depths include the sizes
    galaxies = ag.observe(galaxies, survey, limits={"i": _MAGNITUDE_LIMIT}, backend="cpu")
    rows = np.random.default_rng(0).permutation(len(galaxies))[: len(real.redshift)]
    flux, flux_err = (
        np.column_stack([galaxies[f"{kind}_cosmos_{band}"][rows] for band in FILTERS])
        for kind in ("flux", "flux_err")
    )
    for index in 0, 1:  # GALEX's catalogue lacks the faintest fluxes
        threshold = np.quantile(flux[:, index], np.isnan(real.flux[:, index]).mean())
        flux[flux[:, index] < threshold, index] = np.nan
    return Sample(flux, flux_err, galaxies["redshift"][rows])


def compute_peer_features(sample: Sample, training: Sample) -> HostArray:
    """Return a scaled asinh magnitude and adjacent colours, with the median for a missing one."""

    def compute_columns(flux: HostArray) -> HostArray:
        magnitudes = np.arcsinh(flux / np.nanmedian(2 * training.flux_err, axis=0))
        return np.column_stack([0.2 * magnitudes[:, -3], np.diff(magnitudes)])

    columns = compute_columns(sample.flux)
    return np.where(np.isnan(columns), np.nanmedian(compute_columns(training.flux), 0), columns)


def predict_with_sklearn(name: str, training: Sample, test: Sample) -> HostArray:
    """Return the redshifts of the peer `name`: ``neighbours``, ``forest`` or ``extra trees``."""
    features, queries = (compute_peer_features(s, training) for s in (training, test))
    if name == "neighbours":  # GALEX's noisy colours would dominate the distance
        columns = [0, *range(3 if features.shape[1] == len(FILTERS) else 1, features.shape[1])]
        regressor = KNeighborsRegressor(10).fit(features[:, columns], training.redshift)
        return np.median(training.redshift[regressor.kneighbors(queries[:, columns])[1]], axis=1)
    forest_class = RandomForestRegressor if name == "forest" else ExtraTreesRegressor
    max_features = 0.5 if name == "forest" else 1.0
    forest = forest_class(100, min_samples_leaf=2, max_features=max_features, random_state=0)
    return np.asarray(forest.fit(features, training.redshift).predict(queries))


def predict_with_bpz(sample: Sample, data: Path) -> HostArray:
    """Return BPZ's posterior modes, after fitting zero points to `sample`'s own redshifts."""
    import desc_bpz
    from desc_bpz import bpz_tools_py3 as bpz
    from desc_bpz import paths

    paths.set_sed_dir(str(directory := Path(desc_bpz.__file__).parent / "data_files/SED"))
    paths.set_fil_dir(str(data / "zcosmos/filters"))
    grid, names = np.arange(0.01, _MAX_REDSHIFT, 0.005), (directory / "CWWSB4.list").read_text()
    templates = np.array(
        [
            [bpz.lf_z_sed(sed, f, grid, units="nu") for f in FILTERS.values()]
            for sed in names.split()
        ]
    )
    templates /= templates[:, _I_BAND, :1, None]
    steps = [a + (b - a) * k / 3 for a, b in itertools.pairwise(templates) for k in range(3)]
    models = np.array([*steps, templates[-1]]).transpose(2, 0, 1)  # (redshifts, templates, bands)
    # BPZ ignores a band whose error exceeds 1. Its templates fit worse with the other bands.
    sample = sample._replace(flux=np.where(np.isin(list(FILTERS), BPZ_BANDS), sample.flux, np.nan))
    flux_err = np.hypot(sample.flux_err, _BPZ_ERROR_FLOOR * sample.flux)
    flux, flux_err = np.nan_to_num(sample.flux * 1e-9), np.nan_to_num(flux_err * 1e-9, nan=1e9)
    for _ in range(10):
        at_truth = models[abs(grid - sample.redshift[:, None]).argmin(axis=1)] / flux_err[:, None]
        scaled = (flux / flux_err)[:, None]
        fits = at_truth * ((at_truth * scaled).sum(2) / (at_truth**2).sum(2))[..., None]
        best = fits[np.arange(len(flux)), ((fits - scaled) ** 2).sum(2).argmin(axis=1)]
        ratios = np.ma.masked_invalid(best * flux_err / (sample.flux * 1e-9))
        models = models / np.ma.median(ratios, axis=0).filled(1)
    magnitudes, result = -2.5 * np.log10(flux[:, _I_BAND]), np.empty(len(flux))
    for row, magnitude in enumerate(magnitudes):
        prior = bpz.prior(grid, magnitude, "hdfn_gen", len(templates), 2)
        posterior = bpz.p_c_z_t(flux[row], flux_err[row], models).likelihood * prior
        result[row] = grid[posterior.sum(axis=1).argmax()]
    return result
