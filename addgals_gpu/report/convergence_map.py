"""Draw the convergence that a lensed lightcone's farther galaxies sample."""

import contextlib

import numpy as np
from scipy.spatial import KDTree

from addgals_gpu.backend import HostArray
from addgals_gpu.catalog import Catalog, ChunkedCatalog, require_column
from addgals_gpu.errors import InputError
from addgals_gpu.io.catalogs.healpix_directory import read_catalog_footprint
from addgals_gpu.report.lensing_sections import format_redshift_range, select_sources
from addgals_gpu.report.plots import Section
from addgals_gpu.report.sky_map import draw_pixel_map, measure_sky_density
from addgals_gpu.sky.coordinates import compute_unit_vectors, get_child_pixels, get_pixel_centers

CONVERGENCE = "Convergence"

_NEIGHBOR_COUNT, _MIN_PIXEL_COUNT = 6, 30_000


def _list_map_pixels(sources: Catalog) -> tuple[int, HostArray]:
    """Return an nside and the pixels of the footprint, or else of the region with `sources`."""
    if "pixels" not in sources.attrs:
        with contextlib.suppress(InputError):
            footprint = read_catalog_footprint(sources)
            pixels, fractions = footprint.list_pixels(
                nside := footprint.find_nside(_MIN_PIXEL_COUNT)
            )
            return nside, pixels[fractions >= fractions.max() / 2]
    nside, pixels, _ = measure_sky_density(ChunkedCatalog.from_catalog(sources))
    while len(pixels) < _MIN_PIXEL_COUNT:
        nside, pixels = 2 * nside, np.sort(get_child_pixels(pixels), axis=None)
    return nside, pixels


def measure_convergence(sources: Catalog) -> tuple[int, HostArray, HostArray]:
    """Return an nside, ascending NEST pixels, and the mean κ of the `sources` nearest to each."""
    kappa = require_column(sources, "kappa")
    nside, pixels = _list_map_pixels(sources)
    tree = KDTree(compute_unit_vectors(sources["ra"], sources["dec"]), balanced_tree=False)
    _, rows = tree.query(get_pixel_centers(pixels, nside), _NEIGHBOR_COUNT)
    return nside, pixels, kappa[rows].mean(axis=1)


def build_convergence_section(galaxies: Catalog) -> Section:
    """Return the section with the map, or with the reason why it cannot be drawn."""
    try:
        sources = select_sources(galaxies)
        figure = draw_pixel_map(*measure_convergence(sources), "κ", "magma", 0.002)
    except InputError as error:
        return Section.from_error(CONVERGENCE, error)
    caption = (
        f"The mean κ of the {_NEIGHBOR_COUNT} nearest of {len(sources):,} galaxies at "
        f"{format_redshift_range(sources)}. --map-redshift of addgals lens writes a map for one "
        "redshift, at the full resolution."
    )
    return Section(CONVERGENCE, caption, [], figure)
