"""Assemble the validation report of a catalogue or a model as one self-contained HTML page."""

import base64
import contextlib
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import resources
from os import PathLike
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from addgals_gpu import __version__, defaults, progress
from addgals_gpu.arrays import convert_units
from addgals_gpu.backend import Backend, get_backend
from addgals_gpu.catalog import (
    Catalog,
    ChunkedCatalog,
    concatenate_chunks,
    narrow_complete_range,
    require_attribute,
    require_column,
)
from addgals_gpu.errors import InputError
from addgals_gpu.io.models import get_model
from addgals_gpu.io.summary import summarize_contents
from addgals_gpu.model.definition import Model
from addgals_gpu.photometry.rows import validate_chunk
from addgals_gpu.report.colour_sections import build_colour_sections
from addgals_gpu.report.comparison import Comparison, Mock
from addgals_gpu.report.convergence_map import build_convergence_section
from addgals_gpu.report.deviations import ERROR_FLOOR, MAX_RELATIVE_ERROR, summarize_deviations
from addgals_gpu.report.galaxy_sections import GALAXY_SECTIONS
from addgals_gpu.report.lensing_sections import LensingAssessment
from addgals_gpu.report.model_sections import build_model_sections
from addgals_gpu.report.plots import Section, build_sections, draw_panels
from addgals_gpu.report.sky_map import draw_sky_map
from addgals_gpu.report.slice_plot import draw_slice
from addgals_gpu.report.survey_sample import get_redshift_range
from addgals_gpu.report.survey_sections import SurveyAssessment
from addgals_gpu.report.verdicts import MOCK_SIGMAS, REFERENCE_SIGMAS, Check, summarize_checks
from addgals_gpu.simulation import Halos, Particles, validate_type
from addgals_gpu.stats.samples import (
    get_setting,
    hosts_of,
    select,
    to_catalog,
    validate_same_snapshot,
)
from addgals_gpu.stats.weighted import StratifiedSampler

_MAX_BOX_ROWS, _MAX_LIGHTCONE_ROWS = 20_000_000, 2_000_000
_LIGHTCONE_COLUMNS = (
    "position|ra|dec|redshift(_obs)?|mag_r|g_r|sed_coeffs|central|halo_mass|mag_sdss_dr8_[griz]"
    "|kappa|gamma[12](_ia)?"
)


def make_report(
    catalog: Catalog | ChunkedCatalog | Model,
    *,
    model: str | PathLike[str] | Model | None = None,
    reference: Catalog | None = None,
    halos: Halos | None = None,
    reference_halos: Halos | None = None,
    particles: Particles | None = None,
    observed_wp: Any = None,
    observed_galaxies: Any = None,
    observed_area: float | None = None,
    backend: str | Backend = "auto",
) -> str:
    """Return the HTML of a report on `catalog`: a box, a lightcone, or a trained model.

    Counts, redshifts, colours and bias are judged against real surveys, and the angular statistics
    of a lensed lightcone are drawn beside theory. A box is also compared with `reference`, or else
    with the `model` that created it; a built-in model is found by name.
    `halos` and `reference_halos` are needed only if centrals do not mark all hosts. `particles` add
    the bias by separation and the dark matter.

    Colours are compared with the table `observed_wp`, and counts with the table `observed_galaxies`
    of `observed_area` square degrees. `backend` is ``"auto"``, ``"cpu"`` or ``"gpu"``.
    """
    has_box_inputs = any(
        value is not None for value in (model, reference, halos, reference_halos, particles)
    )
    observed = observed_wp, observed_galaxies, convert_units(observed_area, "observed_area", "deg2")
    has_observations = any(value is not None for value in observed)
    if isinstance(catalog, Model):
        if has_box_inputs or has_observations:
            raise InputError(f"{catalog.name} is a model, and its report takes no other input")
        return _render_model_report(catalog)
    if not isinstance(source := catalog, ChunkedCatalog):
        validate_type(source, Catalog, "a catalogue", "read_catalog")
        source = ChunkedCatalog.from_catalog(source)
    catalog, backend = source.schema, get_backend(backend)
    if reference_halos is not None and reference is None:
        raise InputError("--reference-halos (reference_halos=) needs --reference (reference=)")
    if "redshift" not in catalog and (observed_galaxies is not None or observed_area is not None):
        raise InputError(
            f"{catalog.source} is not a lightcone, so --observed-galaxies and --observed-area "
            "do not apply"
        )
    is_lightcone, comparison = "footprint" in catalog.attrs, None
    if is_lightcone and has_box_inputs:
        raise InputError(
            f"{catalog.source} is a lightcone, which is compared only with observations"
        )
    catalog = _read_lightcone_rows(source) if is_lightcone else _read_box_rows(source)
    if not is_lightcone:
        model = None if model is None else get_model(model)
        matter = None if particles is None else to_catalog(particles)
        mock = _create_mock(catalog, halos)
        other = None if reference is None else _create_mock(reference, reference_halos, halos)
        comparison = Comparison(mock, other, matter, backend, model)
        if matter is not None:
            validate_same_snapshot(catalog, matter)
    colour_sections = []
    if has_observations or "sed_coeffs" in catalog:
        colour_sections = build_colour_sections(catalog, backend, *observed)
    assessment = SurveyAssessment(source, backend)
    sections = assessment.build_sections() if "mag_r" in catalog else []
    fields: dict[str, Any] = {"verdicts": assessment.checks, "survey_sections": sections}
    if comparison is not None:
        return _render_box_report(source, comparison, colour_sections, particles, fields)
    low, high = get_redshift_range(catalog)
    headline = (
        f"{source.row_count:,} galaxies in {require_attribute(source.schema, 'area'):,.4g} square "
        f"degrees, from z = {low:.3g} to {high:.3g}"
    )
    fields |= {"sky_image": embed_figure(draw_sky_map(source))}
    sections = colour_sections
    if "lensing" in catalog.attrs:
        galaxies = replace(catalog, attrs=source.schema.attrs)
        sections += LensingAssessment(galaxies, backend).build_sections()
        sections.append(build_convergence_section(galaxies))
    return _render_page([], sections, headline, _describe_catalogs(source), **fields)


def _read_lightcone_rows(source: ChunkedCatalog) -> Catalog:
    """Return a random sample for colours and lensing, with the area that it represents."""
    names = [name for name in source.schema if re.fullmatch(_LIGHTCONE_COLUMNS, name)]
    sampler = StratifiedSampler(source.schema[names].columns, _MAX_LIGHTCONE_ROWS)
    with progress.track_step("Reading galaxies", source.row_count) as advance:
        for rows, chunk in source.report_progress(advance).enumerate_chunks(names):
            validate_chunk(chunk, source.schema, rows.start)
            sampler.add_rows(chunk)
    sample = select(replace(source.schema, columns=sampler.collect_rows()[0]))
    area = require_attribute(sample, "area") * len(sample) / source.row_count
    return replace(sample, attrs=sample.attrs | {"area": area})


def _read_box_rows(source: ChunkedCatalog) -> Catalog:
    """Return all rows, or the centrals and about `_MAX_BOX_ROWS` of the brightest galaxies."""
    schema = source.schema
    if source.row_count <= _MAX_BOX_ROWS or "mag_r" not in schema:
        return source.collect()
    edges = np.arange(-300, 1) / 10
    counts = sum(np.histogram(c["mag_r"], edges)[0] for c in source.iter_chunks(["mag_r"]))
    limit = edges[np.searchsorted(np.cumsum(counts), _MAX_BOX_ROWS)]
    chunks = (
        Catalog(chunk)[(chunk["mag_r"] < limit) | (chunk.get("central", 0) != 0)].columns
        for chunk in source.iter_chunks()
    )
    catalog = replace(schema, columns=concatenate_chunks(chunks))
    return narrow_complete_range(catalog, "mag_r", None, limit)


def _create_mock(catalog: Catalog, halos: Halos | None, fallback: Halos | None = None) -> Mock:
    """Find the hosts in `halos`; or else among the centrals; or else in `fallback`, if it fits."""
    validate_type(catalog, Catalog, "a catalogue", "read_catalog")
    require_attribute(catalog, "box_size")
    require_column(select(catalog), "position")
    if "mag_r" in catalog:
        require_column(catalog, "mag_r")
    if halos is not None:
        return Mock(catalog, hosts_of(catalog, halos))
    for source in None, fallback:
        with contextlib.suppress(InputError):
            return Mock(catalog, hosts_of(catalog, source))
    return Mock(catalog, None)


def _describe_catalogs(source: ChunkedCatalog, *references: Catalog) -> list[tuple[str, Any]]:
    """Return the name and the summary of the catalogue and of any reference."""
    catalogs = [source.schema, *references]
    descriptions = [
        (c.files[0].name if c.files else default, summarize_contents(c, columns=False))
        for c, default in zip(catalogs, ["The catalogue", "the reference"], strict=False)
    ]
    descriptions[0][1]["rows"] = f"{source.row_count:,}"
    return descriptions


def _render_box_report(
    source: ChunkedCatalog,
    comparison: Comparison,
    colour_sections: list[Section],
    particles: Particles | None,
    fields: dict[str, Any],
) -> str:
    with progress.track_step("Measuring the report's statistics"), progress.hide_steps():
        sections = build_sections(GALAXY_SECTIONS, comparison)
    catalogs, model = [mock.galaxies for mock in comparison.mocks], comparison.explicit_model
    catalog, warnings = catalogs[0], []
    redshifts = [c.attrs["redshift"] for c in catalogs if "redshift" in c.attrs]
    if len(redshifts) > 1 and abs(redshifts[1] - redshifts[0]) > 0.01:
        warnings.append(f"The reference is at another redshift, {redshifts[1]:.3g}.")
    if model is not None and model.name != (recorded_name := get_setting(catalog, "model")):
        warnings.append(f"The catalogue names the model {recorded_name}, not {model.name}.")
    headline = f"{source.row_count:,} galaxies in a box of {catalog.attrs['box_size']:g} Mpc/h"
    if "redshift" in catalog.attrs:
        headline += f" at z = {redshifts[0]:.3g}"
    return _render_page(
        sections,
        colour_sections + ([] if model is None else build_model_sections(model)),
        headline,
        _describe_catalogs(source, *catalogs[1:]),
        slice_image=embed_figure(draw_slice(catalog, particles)),
        warnings=warnings,
        **fields,
    )


def _render_model_report(model: Model) -> str:
    if model.training is None:
        raise InputError(f"the model {model.name} is built in, and has no training to report on")
    counts = model.training["galaxies"]
    headline = f"A model trained on {counts.sum():,} galaxies at {len(counts)} epoch(s)"
    provenance = [(model.name, summarize_contents(model))]
    return _render_page(build_model_sections(model), [], headline, provenance)


def embed_figure(figure: Figure) -> tuple[str, int]:
    """Return `figure` as a data URI, and its width on the page in pixels."""
    figure.savefig(stream := io.BytesIO(), format="png", dpi=130)
    uri = "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()
    return uri, round(92 * figure.get_figwidth())


def _embed_section(section: Section) -> tuple[str, int] | None:
    figure = draw_panels(section.panels) if section.panels else section.figure
    return None if figure is None else embed_figure(figure)


def load_template(name: str) -> jinja2.Template:
    """Load the HTML template `name` of this package, which escapes every value."""
    text = (resources.files(__package__) / name).read_text("utf-8")
    return jinja2.Template(text, autoescape=True, undefined=jinja2.StrictUndefined)


def _render_page(
    tested_sections: list[Section],
    other_sections: list[Section],
    headline: str,
    provenance: list[tuple[str, Any]],
    verdicts: Mapping[str, list[Check]] | None = None,
    survey_sections: Sequence[Section] = (),
    **fields: Any,
) -> str:
    """Render the sections, after the `verdicts` and the deviations of `tested_sections`."""
    verdicts = verdicts or {}
    summaries = [(title, row) for title in verdicts for row in summarize_checks(verdicts[title])]
    with progress.track_step("Drawing the report"):
        sections = [
            (section, _embed_section(section))
            for section in (*survey_sections, *tested_sections, *other_sections)
        ]
    page = load_template("page.html").render(
        {"slice_image": None, "sky_image": None, "warnings": []} | fields,
        verdicts=verdicts,
        summaries=summaries,
        sigmas=(MOCK_SIGMAS, REFERENCE_SIGMAS),
        names=[name for name, _ in provenance],
        headline=headline,
        has_summary=bool(tested_sections),
        deviations=list(filter(None, map(summarize_deviations, tested_sections))),
        region_count=defaults.JACKKNIFE_REGIONS,
        error_floor=ERROR_FLOOR,
        max_relative_error=MAX_RELATIVE_ERROR,
        sections=sections,
        provenance=provenance,
        version=__version__,
    )
    return page.encode(errors="replace").decode()  # a file's name need not be valid UTF-8
