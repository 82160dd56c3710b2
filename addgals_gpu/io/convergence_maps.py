"""Convergence maps in FITS: HEALPix for a wide footprint, and an image for a small field."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits

from addgals_gpu.backend import HostArray
from addgals_gpu.errors import InputError
from addgals_gpu.io.files import write_file_atomically
from addgals_gpu.io.footprints import create_healpix_table
from addgals_gpu.io.tables.binary import open_fits_hdus
from addgals_gpu.sky.coordinates import (
    compute_angles,
    compute_unit_vectors,
    get_pixel_centers,
    get_pixel_radius,
)
from addgals_gpu.sky.footprints import SKY_AREA, Footprint

FINGERPRINT_KEYWORD = "LENSHASH"
"""The keyword whose value identifies the particles and the options that a map was computed from."""

_BATCH_SIZE = 1 << 20
_COARSE_NSIDE = 32
_UNSEEN = -1.6375e30  # HEALPix's value of a pixel without data


class HealpixLayout:
    """The NEST pixels of `footprint`, at the nside that is nearest to `resolution` arcmin."""

    def __init__(self, footprint: Footprint, resolution: float) -> None:
        self._footprint = footprint
        self._nside = 1 << max(round(math.log2(60 * math.sqrt(SKY_AREA / 12) / resolution)), 0)

    def _iter_batches(self) -> Iterator[tuple[HostArray, HostArray]]:
        """Yield pixels and their directions, if the footprint contains those."""
        parents = self._footprint.list_pixels(nside := min(self._nside, _COARSE_NSIDE))[0]
        size = (self._nside // nside) ** 2
        for start in range(0, len(parents) * size, _BATCH_SIZE):
            indices = np.arange(start, min(start + _BATCH_SIZE, len(parents) * size))
            pixels = parents[indices // size] * size + indices % size
            directions = get_pixel_centers(pixels, self._nside)
            is_inside = self._footprint.contains(directions)
            yield pixels[is_inside], directions[is_inside]

    def iter_directions(self) -> Iterator[HostArray]:
        """Yield the unit vectors of the pixels that have a value."""
        return (directions for _, directions in self._iter_batches())

    def create_hdus(self, values: HostArray) -> Any:
        """Return the file's contents for the `values` in the order of `iter_directions`."""
        pixels = np.concatenate([pixels for pixels, _ in self._iter_batches()])
        table = create_healpix_table("KAPPA", self._nside, pixels, values, _UNSEEN)
        table.header["BAD_DATA"] = _UNSEEN
        return fits.HDUList([fits.PrimaryHDU(), table])


class ImageLayout:
    """A stereographic image of `footprint`, with north up and pixels of `resolution` arcmin."""

    def __init__(self, footprint: Footprint, resolution: float) -> None:
        from astropy.wcs import WCS

        nside = footprint.find_nside(4000)
        centers = get_pixel_centers(footprint.list_pixels(nside)[0], nside)
        self._footprint, self._wcs, size = footprint, WCS(naxis=2), resolution / 60
        header = self._wcs.wcs
        header.ctype, header.cdelt = ["RA---STG", "DEC--STG"], [-size, size]
        header.crval = np.ravel(compute_angles(centers.mean(axis=0)[None]))
        points = np.array(self._wcs.wcs_world2pix(*compute_angles(centers), 1))
        margin = 2 * math.degrees(get_pixel_radius(nside)) / size  # the projection stretches by ≤ 2
        low, high = np.floor(points.min(axis=1) - margin), np.ceil(points.max(axis=1) + margin)
        header.crpix = 1 - low
        self._shape = tuple(int(count) for count in (high - low + 1)[::-1])

    def _iter_batches(self) -> Iterator[tuple[HostArray, HostArray]]:
        """Yield flat indices of pixels and their directions, if the footprint contains those."""
        for start in range(0, pixel_count := math.prod(self._shape), _BATCH_SIZE):
            indices = np.arange(start, min(start + _BATCH_SIZE, pixel_count))
            rows, columns = np.divmod(indices, self._shape[1])
            directions = compute_unit_vectors(*self._wcs.wcs_pix2world(columns, rows, 0))
            is_inside = self._footprint.contains(directions)
            yield indices[is_inside], directions[is_inside]

    def iter_directions(self) -> Iterator[HostArray]:
        """Yield the unit vectors of the pixels that have a value."""
        return (directions for _, directions in self._iter_batches())

    def create_hdus(self, values: HostArray) -> Any:
        """Return the file's contents for the `values` in the order of `iter_directions`."""
        image = np.full(self._shape, np.nan, np.float32)
        image.flat[np.concatenate([indices for indices, _ in self._iter_batches()])] = values
        return fits.HDUList([fits.PrimaryHDU(image, self._wcs.to_header())])


MapLayout = HealpixLayout | ImageLayout


def has_fingerprint(path: Path, fingerprint: str) -> bool:
    """Return whether `path` is a map whose `FINGERPRINT_KEYWORD` is `fingerprint`."""
    if path.is_file():
        with suppress(InputError), open_fits_hdus(path) as hdus:
            return bool(hdus[-1].header.get(FINGERPRINT_KEYWORD) == fingerprint)
    return False


def write_map(
    path: Path, layout: MapLayout, values: HostArray, keywords: Mapping[str, Any], overwrite: bool
) -> None:
    """Write the `values` of the directions of `layout`, with further header `keywords`."""
    hdus = layout.create_hdus(values)
    hdus[-1].header.update(keywords)
    with write_file_atomically(path, overwrite=overwrite) as temporary_path:
        hdus.writeto(temporary_path)
