"""Halo masses and radii, their conversion between definitions, and the selection of hosts."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from addgals_gpu.backend import HostArray
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.errors import InputError
from addgals_gpu.halos.membership import find_hosts
from addgals_gpu.simulation import Halos, parse_linking_parameter
from addgals_gpu.sky.coordinates import compute_radii
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.sky.regions import map_positions

# Snapshots do not record these. They enter a conversion only through the concentration.
_SIGMA_8, _SPECTRAL_INDEX, _BARYON_FRACTION = 0.82, 0.96, 0.164
_LINKING_RANGE = 0.1, 0.4  # within which a group approximates a halo
_SAMPLE_SIZE = 1000
_PROPER_TOLERANCE = 0.03  # in ln(radius)
_MAX_RATIO = 1.35  # of radii; below the 1 / h of a unit that lacks its h
_CONVERSION_STEP = 0.1  # in ln(1 + z), between the epochs at which masses are converted

_log = logging.getLogger(__name__)


@contextmanager
def use_colossus_cosmology(cosmology: Cosmology) -> Iterator[Any]:
    """Set colossus's global cosmology to `cosmology` within the block, without a disk cache."""
    from colossus.cosmology import cosmology as colossus
    from colossus.halo import concentration
    from colossus.utils.storage import StorageUser

    # The concentration module ignores `persistence`, and returns NaN if the home is read-only.
    if concentration.storageUser is None:
        concentration.storageUser = StorageUser("halo.concentration", "", str, str, None)
    previous = colossus.current_cosmo
    dark_energy = {"de_model": "w0wa", "w0": cosmology.w0, "wa": cosmology.wa}
    try:
        yield colossus.setCosmology(
            "addgals",
            flat=False,
            H0=100 * cosmology.h,
            Om0=cosmology.total_matter,  # colossus has no massive neutrinos
            Ode0=cosmology.Ode0,
            Ob0=cosmology.Ob0 or _BARYON_FRACTION * cosmology.Om0,
            sigma8=_SIGMA_8,
            ns=_SPECTRAL_INDEX,
            relspecies=False,
            persistence="",
            **({} if (cosmology.w0, cosmology.wa) == (-1, 0) else dark_energy),
        )
    finally:
        colossus.setCurrent(previous)


def _get_spherical_definition(definition: str) -> str:
    """Return the spherical-overdensity definition that is equivalent to `definition`.

    An isothermal sphere that ends where two particles lie within a linking length b has 9 / (2π b³)
    times the mean density (Lacey & Cole 1994). The percolation edge of a smooth NFW halo (More et
    al. 2011) gives virial masses 15% too large or more, because real groups absorb neighbours.
    """
    if (linking := parse_linking_parameter(definition)) is None:
        return definition
    if not _LINKING_RANGE[0] <= linking <= _LINKING_RANGE[1]:
        raise InputError(
            f"groups linked at {linking:g} of the mean spacing cannot be converted to halos; "
            "the linking length must be {} to {}".format(*_LINKING_RANGE)
        )
    return f"{round(9 / (2 * math.pi * linking**3))}m"


def compute_halo_radius(
    mass: HostArray, definition: str, cosmology: Cosmology, redshift: float | HostArray
) -> HostArray:
    """Return the comoving radius in Mpc/h of halos whose `mass` is in Msun/h and `definition`."""
    from colossus.halo import mass_so

    with use_colossus_cosmology(cosmology):
        physical = mass_so.densityThreshold(redshift, _get_spherical_definition(definition))
    density = physical * 1e9 / (1 + redshift) ** 3
    return np.cbrt(mass / (4 / 3 * math.pi * density))


class RadiusRatios(NamedTuple):
    """The median of radius / implied radius, if the radii are comoving and if they are proper."""

    comoving: float
    proper: float

    def scale_radii(self, factor: float) -> "RadiusRatios":
        """Return the ratios of the radii multiplied by `factor`."""
        return RadiusRatios(self.comoving * factor, self.proper * factor)

    @property
    def is_proper(self) -> bool:
        """Whether the radii match as proper lengths, and clearly better than as comoving ones."""
        tolerance = min(_PROPER_TOLERANCE, abs(math.log(self.comoving)) / 3)
        return abs(math.log(self.proper)) < tolerance

    def validate_radii(self, definition: str) -> None:
        """Raise `InputError` unless the radii match the masses as comoving or as proper lengths."""
        if not (self.is_proper or 1 / _MAX_RATIO < self.comoving < _MAX_RATIO):
            raise InputError(
                f"the radii are {self.comoving:.3g} times the comoving radii of the masses as "
                f"M{definition}; check the units of both and --mass-definition, or remove the "
                "radius column to derive the radii from the masses"
            )


def measure_radius_ratios(
    mass: HostArray,
    radius: HostArray,
    definition: str,
    cosmology: Cosmology,
    redshift: float | HostArray,
) -> RadiusRatios | None:
    """Return the ratios of a sample, or None for friends-of-friends groups or no usable row."""
    rows = np.flatnonzero((mass > 0) & (radius > 0))
    rows = rows[:: 1 + len(rows) // _SAMPLE_SIZE]
    if not len(rows) or parse_linking_parameter(definition):
        return None
    redshift = redshift[rows] if isinstance(redshift, np.ndarray) else redshift
    ratios = radius[rows] / compute_halo_radius(mass[rows], definition, cosmology, redshift)
    return RadiusRatios(float(np.median(ratios)), float(np.median(ratios * (1 + redshift))))


def convert_masses(
    mass: HostArray,
    source_definition: str,
    target_definition: str,
    cosmology: Cosmology,
    redshift: float,
) -> HostArray:
    """Convert `mass` between definitions, for NFW halos with Diemer & Joyce's (2019) c(M)."""
    from colossus.halo import mass_adv

    grid = np.logspace(8, 16, 65)
    with use_colossus_cosmology(cosmology):
        converted = mass_adv.changeMassDefinitionCModel(
            grid,
            redshift,
            _get_spherical_definition(source_definition),
            _get_spherical_definition(target_definition),
            c_model="diemer19",
        )[0]
    return mass * np.interp(np.log(np.maximum(mass, grid[0])), np.log(grid), converted / grid)


def compute_nfw_shape(
    scaled_radius: HostArray, mass: float, definition: str, cosmology: Cosmology, redshift: float
) -> HostArray:
    """Return an NFW halo's density at r / R = `scaled_radius`, relative to that at R."""
    from colossus.halo.concentration import concentration

    with use_colossus_cosmology(cosmology):
        c = concentration(mass, _get_spherical_definition(definition), redshift, model="diemer19")
    return (1 + c) ** 2 / (scaled_radius * (1 + c * scaled_radius) ** 2)


def find_host_rows(ids: HostArray, is_host: HostArray) -> HostArray | None:
    """Return the rows of the hosts in the order of their `ids`, or None if that is every row."""
    if (ids[1:] > ids[:-1]).all():
        return None if is_host.all() else np.flatnonzero(is_host)
    order = np.argsort(ids)
    return order[is_host[order]]


def select_hosts(halos: Halos, definition: str) -> Halos:
    """Return the hosts among `halos` of known redshift, by ID, converted to `definition`.

    The result shares the arrays that need no change.
    """
    assert halos.cosmology is not None
    assert halos.redshift is not None
    epoch = halos.cosmology, halos.redshift
    radius, is_host = halos.radius, halos.is_host
    if radius is None:
        radius = compute_halo_radius(halos.mass, halos.mass_definition, *epoch)
    else:  # a list that was read without its redshift could not be checked then
        ratios = measure_radius_ratios(halos.mass, radius, halos.mass_definition, *epoch)
        if ratios and ratios.is_proper:
            _log.warning("%s: the radii are proper, and are converted to comoving", halos.source)
            radius = radius * (1 + halos.redshift)
    if is_host is None:
        is_host = find_hosts(halos.position, radius, halos.box_size)
    if radius is not halos.radius or is_host is not halos.is_host:
        halos = replace(halos, radius=radius, is_host=is_host)
    if (rows := find_host_rows(halos.id, is_host)) is not None:
        halos = halos[rows]
    if halos.mass_definition == definition:
        return halos
    mass = convert_masses(halos.mass, halos.mass_definition, definition, *epoch)
    radius = compute_halo_radius(mass, definition, *epoch)
    return replace(halos, mass=mass, radius=radius, mass_definition=definition)


def select_lightcone_hosts(halos: Halos, definition: str, cosmology: Cosmology) -> Halos:
    """Apply `select_hosts` to a lightcone, with each halo at the redshift of its distance.

    Positions are rounded to float32, like those of a lightcone's particles.
    """
    position = halos.position.astype(np.float32, copy=False)
    mass, table = halos.mass.astype(np.float64, copy=False), get_distance_table(cosmology)
    redshift = map_positions(lambda chunk: table.compute_redshift(compute_radii(chunk)), position)
    radius, is_host = halos.radius, halos.is_host
    if len(halos) == 0:
        radius, is_host = np.empty(0), np.empty(0, bool)
    if radius is None:
        radius = compute_halo_radius(mass, halos.mass_definition, cosmology, redshift)
    if is_host is None:
        is_host = find_hosts(position, radius, None)
    if halos.mass_definition != definition and len(halos):
        steps, converted = np.log1p(redshift) / _CONVERSION_STEP, np.zeros(len(mass))
        for node in range(int(steps.min()), int(steps.max()) + 2):
            weight = np.maximum(1 - np.abs(steps - node), 0)
            epoch = np.expm1(node * _CONVERSION_STEP)
            rows = np.flatnonzero(weight)
            source = mass[rows], halos.mass_definition
            converted[rows] += weight[rows] * convert_masses(*source, definition, cosmology, epoch)
        mass, radius = converted, compute_halo_radius(converted, definition, cosmology, redshift)
    halos = replace(halos, position=position, mass=mass, radius=radius, is_host=is_host)
    halos = replace(halos, mass_definition=definition, cosmology=cosmology)
    host_rows = find_host_rows(halos.id, is_host)
    return halos if host_rows is None else halos[host_rows]
