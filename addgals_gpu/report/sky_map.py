"""Draw the density of a lightcone's galaxies on the sky."""

import contextlib
import math

import numpy as np
from matplotlib.figure import Figure

from addgals_gpu import progress
from addgals_gpu.backend import HostArray
from addgals_gpu.catalog import ChunkedCatalog, require_attribute, require_columns
from addgals_gpu.errors import InputError
from addgals_gpu.io.catalogs.healpix_directory import read_catalog_footprint
from addgals_gpu.sky.coordinates import angles_to_pixels, compute_angles, get_pixel_centers
from addgals_gpu.sky.footprints import SKY_AREA

_GALAXIES_PER_PIXEL, _MIN_PIXEL_COUNT, _MAX_PIXEL_COUNT, _MAX_NSIDE = 60, 30, 20_000, 1 << 14
_MIN_COVERED_FRACTION = 0.3  # of a pixel that is drawn
_IMAGE_SIZE = 700


def measure_sky_density(catalog: ChunkedCatalog) -> tuple[int, HostArray, HostArray]:
    """Return an nside, the ascending NEST pixels of `catalog`, and their galaxies per deg²."""
    require_columns(schema := catalog.schema, "ra", "dec")
    target = min(max(catalog.row_count / _GALAXIES_PER_PIXEL, _MIN_PIXEL_COUNT), _MAX_PIXEL_COUNT)
    level = round(math.log(target * SKY_AREA / (12 * require_attribute(schema, "area")), 4))
    nside = min(1 << max(level, 0), _MAX_NSIDE)
    pixels, counts = np.empty(0, np.int64), np.empty(0)
    with progress.track_step("Mapping the sky", catalog.row_count) as advance:
        for chunk in catalog.report_progress(advance).iter_chunks(["ra", "dec"]):
            indices = angles_to_pixels(chunk["ra"], chunk["dec"], nside)
            new_pixels, new_counts = np.unique(indices, return_counts=True)
            pixels, rows = np.unique(np.append(pixels, new_pixels), return_inverse=True)
            counts = np.bincount(rows, np.append(counts, new_counts))
    with contextlib.suppress(InputError):  # without a footprint, pixels at its edge appear sparse
        if "pixels" not in schema.attrs:
            listed, covered = read_catalog_footprint(schema).list_pixels(nside)
            is_drawn = covered > min(_MIN_COVERED_FRACTION, covered.max() / 2)
            counts = np.interp(listed, pixels, counts) * np.isin(listed, pixels)
            pixels, counts = listed[is_drawn], counts[is_drawn] / covered[is_drawn]
    return nside, pixels, counts * 12 * nside**2 / SKY_AREA


def draw_sky_map(catalog: ChunkedCatalog) -> Figure:
    """Draw `measure_sky_density`."""
    nside, pixels, density = measure_sky_density(catalog)
    figure = draw_pixel_map(nside, pixels, density, "galaxies per deg²", "viridis", 0.01)
    figure.axes[0].set(title=f"HEALPix nside {nside}")
    return figure


def draw_pixel_map(
    nside: int, pixels: HostArray, values: HostArray, label: str, colour_map: str, tail: float
) -> Figure:
    """Draw the `values` of the ascending NEST `pixels` in right ascension and declination.

    The fraction `tail` of the values lies beyond each end of the colour scale.
    """
    ra, dec = compute_angles(get_pixel_centers(pixels, nside))
    ra, padding = np.sort(ra), math.sqrt(SKY_AREA / 12) / nside
    gaps = np.diff(ra, append=ra[0] + 360)  # the map starts after the widest one
    start, stop = ra[gaps.argmax()] + gaps.max() - 360, ra[gaps.argmax()]
    ra_range = (start - padding, stop + padding) if gaps.max() > 2 * padding else (0, 360)
    dec_range = max(dec.min() - padding, -90), min(dec.max() + padding, 90)
    grid_ra, grid_dec = np.meshgrid(*(np.linspace(*r, _IMAGE_SIZE) for r in (ra_range, dec_range)))
    grid_pixels = angles_to_pixels(grid_ra.ravel() % 360, grid_dec.ravel(), nside)
    rows = np.searchsorted(pixels, grid_pixels).clip(max=len(pixels) - 1)
    image = np.where(pixels[rows] == grid_pixels, values[rows], np.nan).reshape(grid_ra.shape)
    shape = np.ptp(dec_range) / np.ptp(ra_range) / math.cos(math.radians(np.mean(dec_range)))
    shape = float(np.clip(shape, 0.25, 1.3))
    figure = Figure(figsize=(min(4.6 / shape, 9) + 2, min(9 * shape, 4.6) + 0.7))
    figure.set_layout_engine("compressed")
    axes, (low, high) = figure.subplots(), np.quantile(values, [tail, 1 - tail])
    extent = ra_range[0], ra_range[1], *dec_range
    drawn = axes.imshow(
        image, colour_map, origin="lower", extent=extent, aspect="auto", vmin=low, vmax=high
    )
    axes.set(xlabel="RA [deg]", ylabel="Dec [deg]", xlim=ra_range[::-1], box_aspect=shape)
    axes.xaxis.set_major_formatter(lambda value, _: f"{value % 360:g}")
    figure.colorbar(drawn, label=label)
    return figure
