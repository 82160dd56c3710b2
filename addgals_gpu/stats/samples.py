"""Catalogues, halos and particles as samples to measure: selections, hosts and positions."""

import math
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from addgals_gpu.arrays import convert_units, get_value_range
from addgals_gpu.backend import HostArray, to_host
from addgals_gpu.catalog import (
    Catalog,
    get_cosmology,
    get_h,
    get_magnitude_limit,
    narrow_complete_range,
    require_attribute,
    require_column,
)
from addgals_gpu.errors import InputError, prefix_errors
from addgals_gpu.halos.masses import select_hosts
from addgals_gpu.halos.membership import compute_separations
from addgals_gpu.model.luminosity import compute_red_threshold
from addgals_gpu.simulation import Halos, Particles, find_snapshot_difference
from addgals_gpu.sky.coordinates import (
    compute_angles,
    compute_signed_distances,
    compute_unit_vectors,
)
from addgals_gpu.stats.redshift_space import redshift_space
from addgals_gpu.stats.selection import Expression, parse_conditions

SampleSource = Catalog | Halos | Particles
Range = tuple[float | None, float | None]

_MIN_REDSHIFT = -0.05  # 15,000 km/s; a lower value is a sentinel
_BOX_SIZE_TOLERANCE = 2e-3


def to_catalog(source: SampleSource, mass_definition: str | None = None) -> Catalog:
    """Return `source` as a catalogue. Of halos it contains the hosts, in the ``halo_`` columns."""
    if isinstance(source, Catalog):
        if source.attrs.get("kind") in ("model", "correction"):
            raise InputError(f"{source.source} is a model, not a catalogue")
        return source
    if not isinstance(source, Halos | Particles):
        raise InputError(f"a Catalog, Halos or Particles are needed, not {type(source).__name__}")
    columns: dict[str, Any] = {}
    if isinstance(source, Halos):
        if source.cosmology is not None and source.redshift is not None:
            source = select_hosts(source, mass_definition or source.mass_definition)
        elif source.is_host is not None:
            source = source[source.is_host]
        columns |= source.properties
        columns |= {"halo_id": source.id, "halo_mass": source.mass, "halo_radius": source.radius}
    columns["position"] = source.position
    if source.has_velocities:
        columns["velocity"] = source.velocity
    cosmology = source.cosmology and asdict(source.cosmology)
    attrs = {"box_size": source.box_size, "redshift": source.redshift, "cosmology": cosmology}
    return Catalog(
        {name: values for name, values in columns.items() if values is not None},
        {name: value for name, value in attrs.items() if value is not None},
        files=source.files,
    )


def get_snapshot_attrs(catalog: Catalog) -> dict[str, Any]:
    """Return the box size, redshift and cosmology among the attributes of `catalog`."""
    return {k: v for k, v in catalog.attrs.items() if k in ("box_size", "redshift", "cosmology")}


def get_setting(catalog: Catalog, name: str, default: Any = None) -> Any:
    """Return the value of the option `name` with which `catalog` was created, or `default`."""
    return catalog.attrs.get("settings", {}).get(name, default)


def validate_same_snapshot(catalog: Catalog, other: Catalog) -> None:
    """Reject an `other` catalogue from another box, epoch or cosmology than `catalog`."""
    difference = None
    if "cosmology" in catalog.attrs and "cosmology" in other.attrs:
        difference = get_cosmology(catalog).find_difference(get_cosmology(other), compare_h=False)
        # The attributes of a box have the default w0, wa and Ok0 where its header had none.
        if difference and difference[0] != "Omega_m" and "footprint" not in other.attrs:
            difference = None
    if difference := difference or find_snapshot_difference(
        catalog.attrs, other.attrs, _BOX_SIZE_TOLERANCE
    ):
        name, value, other_value = difference
        raise InputError(
            f"{other.source} has {name} {other_value:g}, but {catalog.source} has {value:g}"
        )


def select(
    source: SampleSource,
    condition: str | Iterable[str | Expression] | None = None,
    *,
    mag_r: Range = (None, None),
    halo_mass: Range = (None, None),
    colour: str | None = None,
    central: bool | None = None,
) -> Catalog:
    """Return the rows of `source` that pass every cut. An empty selection is an error.

    `condition` is text such as ``"mag_des_y5_i < 22.5 and 0.2 <= redshift < 0.4"``, or several.
    `mag_r` is a range in M_r - 5 log h and `halo_mass` one in Msun/h. A range includes its lower
    bound, and either bound may be None. `colour` is ``"red"`` for g - r > 0.21 - 0.03 M_r, or
    ``"blue"``. `central` selects the centrals if true, and the other galaxies if false.
    """
    catalog = to_catalog(source)
    mag_r = tuple(convert_units(mag_r, "mag_r", "mag"))
    halo_mass = tuple(convert_units(halo_mass, "halo_mass", "Msun/h", get_h(catalog)))
    terms, limit = parse_conditions(condition), get_magnitude_limit(catalog)
    ranges = [("mag_r", mag_r), ("halo_mass", halo_mass)]
    ranges += [(name, term.get_bounds(name)) for term in terms for name in ("mag_r", "halo_mass")]
    faintest = min(
        (r[1] for name, r in ranges if name == "mag_r" and r[1] is not None), default=limit
    )
    if faintest > limit + 1e-6:
        raise InputError(f"{catalog.source} ends at magnitude {limit:g}, short of {faintest:g}")
    cuts = {f"({t.text})" if " or " in t.text else t.text: t.compute_mask(catalog) for t in terms}
    for name, (low, high) in ("mag_r", mag_r), ("halo_mass", halo_mass):
        if low is not None:
            cuts[f"{name} >= {low:g}"] = require_column(catalog, name) >= low
        if high is not None:
            cuts[f"{name} < {high:g}"] = require_column(catalog, name) < high
    if colour is not None:
        if colour not in ("red", "blue"):
            raise InputError(f"the colour must be red or blue, not {colour!r}")
        g_r = require_column(catalog, "g_r")
        is_red = g_r > compute_red_threshold(require_column(catalog, "mag_r"))
        cuts[f"the colour {colour}"] = is_red == (colour == "red")
    if central is not None:
        cuts[f"central = {central}"] = require_column(catalog, "central") == central
    selected = catalog[np.flatnonzero(np.all(list(cuts.values()), axis=0))] if cuts else catalog
    if len(selected) == 0:
        cause = f"no row has {' and '.join(cuts)}" if cuts else "the catalogue has no rows"
        raise InputError(f"the selection from {catalog.source} is empty: {cause}")
    for name, bounds in ranges:
        selected = narrow_complete_range(selected, name, *bounds)
    return selected


def subsample_rows(catalog: Catalog, max_rows: int) -> Catalog:
    """Return at most `max_rows` rows, drawn with a fixed seed. Their clustering is unbiased."""
    if len(catalog) <= max_rows:
        return catalog
    return catalog[np.sort(np.random.default_rng(0).choice(len(catalog), max_rows, replace=False))]


def validate_host_ids(hosts: Catalog) -> HostArray:
    """Return the IDs of `hosts`, which must have one row for each halo."""
    ids = require_column(hosts, "halo_id")
    if len(ids) == 0:
        raise InputError(f"{hosts.source} has no hosts")
    if not np.diff(np.sort(ids)).all():
        raise InputError(f"{hosts.source} has several rows for one halo; see hosts_of")
    return ids


def find_host_rows(galaxies: Catalog, hosts: Catalog) -> HostArray:
    """Return each galaxy's row in `hosts`, or -1. Centrals must lie at the hosts of their IDs."""
    validate_same_snapshot(galaxies, hosts)
    ids, galaxy_ids = validate_host_ids(hosts), require_column(galaxies, "halo_id")
    order = np.argsort(ids)
    rows = order[np.searchsorted(ids[order], galaxy_ids).clip(max=len(ids) - 1)]
    rows[ids[rows] != galaxy_ids] = -1
    is_central = require_column(galaxies, "central").astype(bool) & (rows >= 0)
    offsets = compute_separations(
        require_column(galaxies, "position")[is_central],
        require_column(hosts, "position")[rows[is_central]],
        galaxies.attrs.get("box_size"),
    )
    if len(offsets) and np.median(np.linalg.norm(offsets, axis=1)) > 1:
        raise InputError(f"the halo IDs of {galaxies.source} are not those of {hosts.source}")
    return rows


def hosts_of(catalog: Catalog, halos: SampleSource | None = None) -> Catalog:
    """Return the host halos of a `catalog` from which no selection was made.

    They are the hosts of `halos`, in the catalogue's mass definition. Without `halos`, they are the
    table that `sham` stores, or else the catalogue's centrals.
    """
    if halos is None and "halo_id" in catalog.tables.get("halos", ()):
        return replace(catalog.tables["halos"], files=catalog.files)
    if halos is not None:
        hosts = to_catalog(halos, get_setting(catalog, "mass_definition"))
        missing = (find_host_rows(catalog, hosts) < 0)[catalog["central"].astype(bool)]
        if missing.sum() > 0.01 * len(missing):
            raise InputError(
                f"{hosts.source} lacks the hosts of {missing.sum():,} centrals of {catalog.source}"
            )
        return hosts
    centrals = catalog[require_column(catalog, "central").astype(bool)]
    host_count = catalog.attrs.get("diagnostics", {}).get("resolved_hosts", math.inf)
    if not 0 < 0.99 * host_count <= len(centrals):
        raise InputError(
            f"the centrals of {catalog.source} miss some hosts: pass its halos (--halos)"
        )
    return narrow_complete_range(centrals, "halo_mass", get_setting(catalog, "min_halo_mass"), None)


def has_sky_columns(catalog: Catalog, *names: str) -> bool:
    """Return whether `catalog` has ``ra``, ``dec`` and the columns `names`."""
    return {"ra", "dec", *names} <= {*catalog}


def validate_angles(catalog: Catalog) -> None:
    """Reject an ``ra`` or ``dec`` that is not in degrees, such as a sentinel for a null value."""
    for name, (low, high) in {"ra": (-360, 720), "dec": (-90, 90)}.items():
        for value in get_value_range(require_column(catalog, name)):
            if not low <= value <= high:
                raise InputError(
                    f"{catalog.source}: column {name} reaches {value:.6g}, "
                    f"but must lie between {low} and {high} degrees"
                )


def require_angles(catalog: Catalog, name: str) -> tuple[HostArray, HostArray]:
    """Return ``ra`` and ``dec`` of the argument `name`, or else those of its positions."""
    if not isinstance(catalog, Catalog):
        raise InputError(f"{name} must be a Catalog, not {type(catalog).__name__}")
    if len(catalog) == 0:
        raise InputError(f"{name} is empty: there is nothing to measure")
    if "position" in catalog and not has_sky_columns(catalog):
        if "box_size" in catalog.attrs and "footprint" not in catalog.attrs:
            raise InputError(f"{catalog.source} is a periodic box, but angles need a lightcone")
        return compute_angles(to_host(require_column(catalog, "position")))
    validate_angles(catalog)
    ra, dec = (to_host(require_column(catalog, column)) for column in ("ra", "dec"))
    return ra.astype(np.float64, copy=False), dec.astype(np.float64, copy=False)


def add_sky_positions(
    catalog: Catalog, redshift_column: str, reference: Catalog, *, allows_blueshift: bool = False
) -> Catalog:
    """Add positions from the angles and `redshift_column`, in the cosmology of `reference`.

    With `allows_blueshift`, a nearby approaching object moves through the observer.
    """
    cosmology = get_cosmology(reference)
    redshift = require_column(catalog, redshift_column)
    validate_angles(catalog)
    with prefix_errors(catalog.source):
        bound = _MIN_REDSHIFT if allows_blueshift else 0
        if (lowest := get_value_range(redshift)[0]) < bound:
            raise InputError(
                f"column {redshift_column} reaches {lowest:.4g}, but must be at least {bound}"
            )
        distance = compute_signed_distances(redshift, cosmology)
    direction = compute_unit_vectors(require_column(catalog, "ra"), require_column(catalog, "dec"))
    return replace(catalog, columns=catalog.columns | {"position": distance[:, None] * direction})


def in_redshift_space(catalog: Catalog) -> Catalog:
    """Return `catalog` with its positions in redshift space.

    In a box they are displaced along z. On a lightcone they follow from ``redshift_obs``.
    """
    if "footprint" in catalog.attrs or (
        "box_size" not in catalog.attrs and has_sky_columns(catalog)
    ):
        return add_sky_positions(catalog, "redshift_obs", catalog, allows_blueshift=True)
    position = redshift_space(
        require_column(catalog, "position"),
        require_column(catalog, "velocity"),
        redshift=require_attribute(catalog, "redshift"),
        cosmology=get_cosmology(catalog),
        box_size=require_attribute(catalog, "box_size"),
    )
    return replace(catalog, columns=catalog.columns | {"position": position})
