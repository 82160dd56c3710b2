"""The header values that a pair of halo catalogues must share, and the volumes of their box."""

from typing import Protocol

import numpy as np

from addgals_gpu.backend import HostArray
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.errors import InputError
from addgals_gpu.simulation import Halos, SnapshotReader, validate_type

TRAINING, VALIDATION, TEST = range(3)
VOLUME_FRACTIONS = {"training": 0.5, "validation": 0.25, "test": 0.25}
EPOCH_TOLERANCE = 0.01  # of 1 + z


class _HasCosmology(Protocol):
    """Halos or a correction. A cosmology that the header omits is None."""

    @property
    def source(self) -> str: ...
    @property
    def cosmology(self) -> Cosmology | None: ...


def assign_volumes(position: HostArray, box_size: float) -> HostArray:
    """Label each `position`: `TRAINING` if x < `box_size` / 2, `VALIDATION` if y is, or `TEST`."""
    x, y = (position[:, :2] >= box_size / 2).view(np.uint8).T
    return x + (x & y)


def get_header_value(halos: Halos, name: str) -> float:
    """Return the required value `name` of `halos`: box_size, particle_mass or redshift."""
    if (value := getattr(halos, name)) is None:
        options = {"particle_mass": "particle-mass or --high-particle-mass"}
        raise InputError(
            f"{halos.source} does not state its {name.replace('_', ' ')}, which the halo "
            f"correction needs; for a table, pass --{options.get(name, name.replace('_', '-'))}"
        )
    return float(value)


def validate_same_value(
    name: str,
    first: _HasCosmology,
    a: float | None,
    second: _HasCosmology,
    b: float | None,
    atol: float,
) -> None:
    """Reject values `a` of `first` and `b` of `second` that both exist and differ by `atol`."""
    if a is not None and b is not None and abs(a - b) > atol:
        raise InputError(
            f"{first.source} has {name} {a:.5g}, but {second.source} has {b:.5g}: "
            "they must be the same"
        )


def validate_same_resolution(
    halos: Halos, other: _HasCosmology, particle_mass: float | None, mass_definition: str
) -> None:
    """Reject `halos` that lack the `particle_mass`, to 2%, or the `mass_definition` of `other`."""
    actual = get_header_value(halos, "particle_mass")
    validate_same_value("particle mass", halos, actual, other, particle_mass, 0.02 * actual)
    if halos.mass_definition != mass_definition:
        raise InputError(
            f"{halos.source} has {halos.mass_definition} masses, but {other.source} has "
            f"{mass_definition} masses"
        )


def validate_same_epoch(first: Halos | SnapshotReader, second: Halos) -> None:
    """Reject `first` and `second` if they differ by 1% in 1 + z, or in their expansion history."""
    tolerance = EPOCH_TOLERANCE * (1 + (second.redshift or 0))
    validate_same_value("redshift", first, first.redshift, second, second.redshift, tolerance)
    validate_same_cosmology(first, second)


def validate_same_cosmology(first: _HasCosmology, second: _HasCosmology) -> None:
    """Reject `first` and `second` if they differ in their expansion history."""
    if first.cosmology and second.cosmology:
        cosmology = first.cosmology.fill_unspecified(second.cosmology)
        if difference := cosmology.find_difference(second.cosmology, compare_h=False):
            name, value, other_value = difference
            validate_same_value(name, first, value, second, other_value, 0)


def validate_common_box(low: Halos, high: Halos) -> float:
    """Return the box size of `low` and `high`, which must be non-empty and of one box and epoch."""
    for name, halos in ("low", low), ("high", high):
        validate_type(halos, Halos, name, "read_halos")
        if len(halos) == 0:
            raise InputError(f"{halos.source} contains no halos")
    low_size, high_size = (get_header_value(halos, "box_size") for halos in (low, high))
    validate_same_value("box size", high, high_size, low, low_size, 1e-4 * low_size)
    validate_same_epoch(high, low)
    return low_size
