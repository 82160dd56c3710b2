"""``addgals stats`` and ``addgals report``: select their samples, measure, and write."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from addgals_gpu.backend import Backend, get_backend
from addgals_gpu.catalog import Catalog, ChunkedCatalog, require_column
from addgals_gpu.errors import InputError, prefix_errors
from addgals_gpu.io.catalogs.files import (
    format_csv,
    validate_catalog_format,
    write_catalog,
)
from addgals_gpu.io.catalogs.healpix_directory import read_catalog_footprint
from addgals_gpu.io.corrections import is_correction
from addgals_gpu.io.files import validate_output_file, write_file_atomically
from addgals_gpu.io.footprints import parse_footprint
from addgals_gpu.io.hint_validation import require_hints_used
from addgals_gpu.io.hints import NO_HINTS, Hints
from addgals_gpu.io.models import is_model, read_model
from addgals_gpu.io.simulations.plausibility import validate_extent
from addgals_gpu.io.simulations.registry import (
    read_any_file,
    read_halos,
    read_particles,
)
from addgals_gpu.pipeline.stats_inputs import (
    apply_native_hints,
    is_on_sky,
    open_native_catalog,
    read_sample,
    read_sky_sample,
    validate_hints_apply,
)
from addgals_gpu.simulation import Halos
from addgals_gpu.stats.angular import OPTIONAL_SHEAR_COLUMNS, find_default_shear, list_shear_columns
from addgals_gpu.stats.binning import BinOptions
from addgals_gpu.stats.randoms import (
    add_random_positions,
    cut_randoms,
    draw_footprint_randoms,
    list_geometry_terms,
    uses_sample_redshifts,
    validate_randoms,
    validate_sky_coverage,
)
from addgals_gpu.stats.registry import get_statistic, measure_statistic
from addgals_gpu.stats.samples import (
    add_sky_positions,
    get_snapshot_attrs,
    hosts_of,
    in_redshift_space,
    require_angles,
    select,
    to_catalog,
)
from addgals_gpu.stats.selection import Expression, parse_conditions

_BIN_FLAGS = {"low": "min", "high": "max", "count": "bins", "linear": "linear/--log"}

type _Terms = dict[str, list[Expression]]  # the conditions of the sample, and of any cross sample

_log = logging.getLogger(__name__)


def _validate_options(name: str, options: set[str], bins: BinOptions, backend: str) -> None:
    """Reject the `options` that the statistic `name` does not use, and require those it needs."""
    statistic = get_statistic(name)
    draws_randoms = statistic.is_angular and "randoms" in statistic.options
    is_allowed = dict.fromkeys(statistic.options, True) | {
        "halos": "hosts" in statistic.inputs,
        "particles": "particles" in statistic.inputs,
        "redshift_space": statistic.allows_redshift_space,
        "select": True,
        "cross_select": "cross" in statistic.options,
        "footprint": draws_randoms,
        "random_ratio": draws_randoms,
    }
    unused = sorted(option for option in options if not is_allowed.get(option))
    if "bins" not in statistic.inputs:
        unused += [_BIN_FLAGS.get(k, k) for k, value in vars(bins).items() if value is not None]
    if "backend" not in statistic.inputs and backend == "gpu":
        unused.append("backend gpu")
    if unused:
        raise InputError(f"--{unused[0].replace('_', '-')} does not apply to {name}")
    if is_allowed["particles"] and "particles" not in options:
        raise InputError(f"{name} needs --particles")
    if "randoms" in options and options & {"footprint", "random_ratio"}:
        raise InputError(
            "--footprint and --random-ratio draw randoms, so do not apply with --randoms"
        )


def _list_files(sources: Iterable[Any]) -> list[Path]:
    return [file for source in sources for file in getattr(source, "files", ())]


def _compute_positions(catalog: Catalog, sample: Catalog, *, redshift_space: bool) -> Catalog:
    """Return `catalog` with the positions to measure, in the cosmology of `sample`."""
    if "position" not in catalog and is_on_sky(catalog):
        name = "redshift_obs" if redshift_space else "redshift"
        return add_sky_positions(catalog, name, sample, allows_blueshift=redshift_space)
    if catalog is not sample and "box_size" in sample.attrs and "box_size" not in catalog.attrs:
        if is_on_sky(catalog):
            raise InputError(f"{catalog.source} is a lightcone, but {sample.source} is a box")
        extent = float(np.ptp(require_column(catalog, "position"), axis=0).min())
        with prefix_errors(catalog.source):
            validate_extent(extent, 0, sample.attrs["box_size"])
    if not redshift_space:
        return catalog
    return in_redshift_space(replace(catalog, attrs=get_snapshot_attrs(sample) | catalog.attrs))


def _log_missing_weights(catalogs: dict[str, Catalog], weights: str | None) -> None:
    if not any(weights in catalog.columns for catalog in catalogs.values()):
        return  # there are none, or the statistic rejects the name
    for name in "sample", "cross", "randoms":
        if (catalog := catalogs.get(name)) is not None and weights not in catalog.columns:
            level = logging.DEBUG if catalog.attrs.get("kind") == "randoms" else logging.WARNING
            _log.log(level, "%s has no column %s, so its weights are 1", catalog.source, weights)


def _have_same_geometry(terms: _Terms) -> bool:
    return len({frozenset(t.text for t in list_geometry_terms(cut)) for cut in terms.values()}) == 1


def _compute_all_positions(
    catalogs: dict[str, Catalog],
    parent: Catalog,
    terms: _Terms,
    weights: str | None,
    *,
    redshift_space: bool,
) -> dict[str, Catalog]:
    """Return the `sample`, any `cross` sample and their randoms, with the positions to measure."""
    sample = catalogs["sample"]
    result: dict[str, Catalog] = {
        name: _compute_positions(catalogs[name], sample, redshift_space=redshift_space)
        for name in terms
    }
    if (randoms := catalogs.get("randoms")) is None:
        if cuts := list_geometry_terms(chain(*terms.values())):
            raise InputError(
                f"the condition {cuts[0].text} changes the sample's volume, which only a "
                "correlation function with --randoms can allow for"
            )
        return result
    add_positions = partial(add_random_positions, weights=weights, redshift_space=redshift_space)
    is_cut = any(cut_randoms(randoms, cut) is not randoms for cut in terms.values())
    if "cross" in result and (uses_sample_redshifts(randoms) or is_cut):
        # Each sample has its own n(z) or cuts, and shared angles would correlate.
        cross = replace(result["cross"], attrs=sample.attrs | result["cross"].attrs)
        result["cross_randoms"] = add_positions(cut_randoms(randoms[1::2], terms["cross"]), cross)
        randoms = randoms[::2]
    result["randoms"] = add_positions(cut_randoms(randoms, terms["sample"]), result["sample"])
    if not uses_sample_redshifts(randoms):
        if "position" not in parent:
            parent = _compute_positions(parent, parent, redshift_space=redshift_space)
        validate_randoms(result["randoms"], result["sample"], parent)
    if "box_size" not in sample.attrs:
        validate_sky_coverage(result["randoms"], result["sample"])
    return result


def _create_sky_randoms(
    catalogs: dict[str, Catalog], terms: _Terms, footprint: str | None, ratio: float | None
) -> dict[str, Catalog]:
    """Return ``randoms`` for the samples of `terms`, and ``cross_randoms`` if the areas differ."""
    groups = {"randoms": ["sample"], "cross_randoms": ["cross"]}
    if _have_same_geometry(terms):
        groups = {"randoms": list(terms)}
    result = {}
    for key, names in groups.items():
        samples, cuts = [catalogs[name] for name in names], list_geometry_terms(terms[names[0]])
        if "randoms" in catalogs:
            result[key] = cut_randoms(catalogs["randoms"], cuts)
            for sample in samples:
                validate_sky_coverage(result[key], sample)
            continue
        try:
            area = read_catalog_footprint(catalogs["sample"]) if footprint is None else None
        except InputError as error:
            raise InputError(f"{error}; pass --footprint or --randoms") from error
        result[key] = draw_footprint_randoms(
            area or parse_footprint(footprint), samples, cuts, ratio
        )
        _log.info("Drew %s randoms in the footprint", f"{len(result[key]):,}")
    return result


def _prepare_sky_inputs(
    statistic: str, catalogs: dict[str, Catalog], terms: _Terms, options: dict[str, Any]
) -> dict[str, Any]:
    """Return the randoms and the shear of an angular `statistic`."""
    for name in terms:
        require_angles(catalogs[name], name)
        _log.info("Selected %s rows of %s", f"{len(catalogs[name]):,}", catalogs[name].source)
    footprint, ratio = options.get("footprint"), options.get("random_ratio")
    if statistic == "wtheta":
        return _create_sky_randoms(catalogs, terms, footprint, ratio)
    result: dict[str, Any] = {}
    if "randoms" in catalogs or (footprint, ratio) != (
        None,
        None,
    ):  # around which γ_t is subtracted
        result |= _create_sky_randoms(catalogs, {"sample": terms["sample"]}, footprint, ratio)
    if "shear" not in options:
        shears = {
            find_default_shear(catalogs[n]) for n in terms if n == "cross" or statistic == "xipm"
        }
        if len(shears) == 1:  # otherwise each sample takes its own
            result["shear"] = shear = shears.pop()
            _log.info("Using --shear %s", shear)
    return result


def _list_required_columns(
    statistic: str, terms: _Terms, selection: dict[str, Any], shear: str | None
) -> dict[str, set[str]]:
    """Return the columns that the options name, for each sample of `terms`."""
    names = {key: {name for term in cut for name in term.names} for key, cut in terms.items()}
    if get_statistic(statistic).is_angular:  # the other statistics always read these columns
        for key, cut in selection.items():
            if cut not in (None, (None, None)):
                names["sample"] |= {"g_r", "mag_r"} if key == "colour" else {key}
    if shear is not None:
        for key in ["cross"] if statistic == "gammat" else names:
            names[key] |= list_shear_columns(shear)
    return names


def run_stats(
    statistic: str,
    path: Path,
    output: Path | None,
    *,
    selection: dict[str, Any],
    bins: BinOptions,
    backend: str,
    overwrite: bool,
    hints: Hints = NO_HINTS,
    **options: Any,
) -> Catalog:
    """Measure `statistic` of the file `path`, and write its table to `output` unless that is None.

    `selection` has arguments of `select`. For a statistic of hosts, its ``halo_mass`` selects the
    hosts and the other cuts select the galaxies. `options` that are None count as not specified.
    Among them, ``select`` and ``cross_select`` are lists of conditions.
    """
    options = {name: value for name, value in options.items() if value is not None}
    _validate_options(statistic, set(options), bins, backend)
    settings = {
        name: value.name if isinstance(value, Path) else value for name, value in options.items()
    }
    paths = {name: options.pop(name) for name in list(options) if isinstance(options[name], Path)}
    is_csv = output is not None and output.suffix.lower() == ".csv"
    if output is not None:
        if not is_csv:
            validate_catalog_format(output)
        validate_output_file(output, overwrite=overwrite, inputs=[path, *paths.values()])
    elif overwrite:
        raise InputError("--overwrite does not apply without --output")
    weights, redshift_space = options.get("weights"), options.pop("redshift_space", False)
    is_angular = get_statistic(statistic).is_angular
    terms = {"sample": parse_conditions(options.pop("select", None))}
    if "cross" in paths or "cross_select" in options or statistic == "gammat":
        terms["cross"] = parse_conditions(options.pop("cross_select", None))
    names = _list_required_columns(statistic, terms, selection, options.get("shear"))
    if "cross" not in paths:
        names["sample"] |= names.pop("cross", set())

    def read_input(name: str, file: Path) -> Catalog:
        arguments = file, hints, weights, names.get(name, ())
        if is_angular:
            has_shear = "shear" in get_statistic(statistic).options and name != "randoms"
            return read_sky_sample(*arguments, OPTIONAL_SHEAR_COLUMNS if has_shear else ())
        return read_sample(*arguments, is_randoms=name == "randoms", velocities=redshift_space)

    with require_hints_used(hints):
        parent = read_input("sample", path)
        halos = read_any_file(paths.pop("halos"), hints) if "halos" in paths else None
        catalogs = {name: read_input(name, file) for name, file in paths.items()}
    inputs = [parent, *catalogs.values()]
    if halos is not None:
        inputs.append(to_catalog(halos[:0] if isinstance(halos, Halos) else halos))
    validate_hints_apply(hints, inputs)
    if output is not None:
        validate_output_file(output, overwrite=overwrite, inputs=_list_files(inputs))

    required, galaxy_selection = get_statistic(statistic).inputs, dict(selection)
    if "hosts" in required:
        is_halo_list = "mag_r" not in parent and halos is None
        hosts = parent if is_halo_list else hosts_of(parent, halos)
        host_terms = [
            t for t in terms["sample"] if "sample" not in required or t.uses_only(["halo_mass"])
        ]
        mass_range = galaxy_selection.pop("halo_mass", (None, None))
        catalogs["hosts"] = select(hosts, host_terms, halo_mass=mass_range)
        terms["sample"] = [
            t for t in terms["sample"] if t not in host_terms or list_geometry_terms([t])
        ]
    if "sample" not in required and any(
        cut not in (None, (None, None)) for cut in galaxy_selection.values()
    ):
        raise InputError(f"{statistic} is of halos, which are selected only by mass or --select")
    catalogs["sample"] = select(parent, terms["sample"], **galaxy_selection)
    if "cross" in terms:
        catalogs["cross"] = select(catalogs.get("cross", parent), terms["cross"])
    _log_missing_weights(catalogs, weights)
    if is_angular:
        options |= _prepare_sky_inputs(statistic, catalogs, terms, options)
        catalogs.pop("randoms", None)
    else:
        catalogs |= _compute_all_positions(
            catalogs, parent, terms, weights, redshift_space=redshift_space
        )
    if "backend" in required:
        options["backend"] = get_backend(backend)
    table = measure_statistic(statistic, options | catalogs | {"bins": bins})
    table.attrs["settings"] |= {"input": path.name, **selection, **settings}
    if output is not None and is_csv:
        with write_file_atomically(output, overwrite=overwrite) as temporary:
            temporary.write_text(format_csv(table), "utf-8")
    elif output is not None:
        write_catalog(table, output, overwrite=overwrite)
    return table


def run_report(
    path: Path,
    output: Path,
    *,
    reference: Path | None = None,
    model: Path | None = None,
    halos: Path | None = None,
    reference_halos: Path | None = None,
    particles: Path | None = None,
    observed_wp: Path | None = None,
    observed_galaxies: Path | None = None,
    observed_area: float | None = None,
    backend: str | Backend,
    overwrite: bool,
    hints: Hints = NO_HINTS,
) -> None:
    """Write the report on `path` to `output`. The other files are as in `make_report`."""
    from addgals_gpu.report.page import make_report

    paths = path, reference, model, halos, reference_halos, particles
    inputs = filter(None, [*paths, observed_wp, observed_galaxies])
    validate_output_file(output, overwrite=overwrite, inputs=inputs)
    if is_correction(path):
        raise InputError(f"{path} is a correction of halos: use addgals correct report")
    if is_model(path) and (hints != NO_HINTS or backend == "gpu"):
        raise InputError(f"{path} is a model: no option for input files or for the GPU applies")
    with require_hints_used(hints):
        snapshot = None if particles is None else read_particles(particles, hints, velocities=False)
        hosts, reference_hosts = (
            None if file is None else read_halos(file, hints) for file in (halos, reference_halos)
        )
        subject = read_model(path) if is_model(path) else open_native_catalog(path)
        reference_catalog = None if reference is None else open_native_catalog(reference).collect()
        if reference_catalog is not None and "box_size" not in reference_catalog.attrs:
            reference_catalog = apply_native_hints(reference_catalog, hints)
        sources: list[Any] = [subject, reference_catalog, snapshot, hosts, reference_hosts]
        if isinstance(subject, ChunkedCatalog):
            sources[0] = apply_native_hints(subject.schema, hints)
            subject = subject._replace(schema=sources[0])
    if isinstance(subject, ChunkedCatalog) and all(source is None for source in sources[2:]):
        validate_hints_apply(hints, [subject.schema])
    validate_output_file(output, overwrite=overwrite, inputs=_list_files(sources))
    page = make_report(
        subject,
        model=model,
        reference=reference_catalog,
        halos=hosts,
        reference_halos=reference_hosts,
        particles=snapshot,
        observed_wp=observed_wp,
        observed_galaxies=observed_galaxies,
        observed_area=observed_area,
        backend=backend,
    )
    with write_file_atomically(output, overwrite=overwrite) as temporary:
        temporary.write_text(page, "utf-8")
