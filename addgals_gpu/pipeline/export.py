"""Export a catalogue for other programs."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from addgals_gpu import defaults
from addgals_gpu.backend import Backend, get_backend
from addgals_gpu.catalog import ChunkedCatalog, get_cosmology, require_columns
from addgals_gpu.errors import InputError
from addgals_gpu.io.catalogs import export
from addgals_gpu.io.catalogs.external import open_galaxies
from addgals_gpu.io.catalogs.formats import SUFFIXES
from addgals_gpu.io.catalogs.healpix_directory import validate_pixel_count
from addgals_gpu.io.files import PathLike, validate_output_directory
from addgals_gpu.photometry.bands import BAND_SHIFT
from addgals_gpu.pipeline.output import OutputTarget
from addgals_gpu.sky.footprints import validate_nside
from addgals_gpu.stages.driver import apply_stages
from addgals_gpu.stages.observe import ObservationStage, to_list

_log = logging.getLogger(__name__)


def _add_template_magnitudes(catalog: ChunkedCatalog, backend: Backend) -> ChunkedCatalog:
    """Add the DES magnitudes of `export.TEMPLATE_BANDS`, if the galaxies have SEDs."""
    if "sed_coeffs" not in catalog.schema:
        return catalog
    stage = ObservationStage.from_options(bands=[*export.DES_FILTERS], band_shift=BAND_SHIFT)
    stage.config = replace(stage.config, fibre_diameter=None)
    stage.config.bands.names[:] = export.TEMPLATE_BANDS
    result = apply_stages([stage], catalog, backend)
    return result._replace(schema=replace(result.schema, attrs=catalog.schema.attrs))


def export_catalog(
    galaxies: Any,
    output: PathLike,
    *,
    format: str | None = None,
    nside: int | None = None,
    survey: str | Sequence[str] | None = None,
    overwrite: bool = False,
    backend: str | Backend = "auto",
) -> None:
    """Write `galaxies`, a catalogue or its file or directory, to `output` for other programs.

    The `format` ``"buzzard"`` is a directory of FITS files for GCRCatalogs, with all bands. Where
    surveys share filters, `survey` names those that get the reader's standard names.
    ``"parquet"`` has only scalar columns: in one file if `output` ends in .parquet, and otherwise
    in a directory. Directories have a file for each HEALPix pixel of `nside`, by default 8.
    `overwrite` permits replacing `output`. `backend` computes Buzzard's DES magnitudes.
    """
    output, catalog, surveys = Path(output), open_galaxies(galaxies), to_list(survey)
    schema, file_format = catalog.schema, SUFFIXES.get(output.suffix.lower())
    selected_format = (format or ("parquet" if file_format == "parquet" else "buzzard")).lower()
    backend = get_backend(backend)
    if selected_format not in ("buzzard", "parquet"):
        raise InputError(f"the format must be buzzard or parquet, not {format!r}")
    if surveys and selected_format == "parquet":
        raise InputError("--survey (survey) applies only to the format buzzard, not to parquet")
    if file_format is not None:
        if (file_format, selected_format) != ("parquet", "parquet"):
            raise InputError(
                f"{output}: an export is a directory, or one file that ends in .parquet"
            )
        if nside is not None:
            raise InputError(f"{output} is one file, but --nside (nside) applies to a directory")
        flat = export.flatten_catalog(catalog)
        return OutputTarget.from_schema(output, flat.schema, overwrite=overwrite).write(flat)
    require_columns(
        schema,
        "ra",
        "dec",
        suggestion="pixels need a lightcone, but a box can go to a .parquet file",
    )
    nside = validate_nside(defaults.NSIDE if nside is None else nside)
    validate_pixel_count(nside, schema.attrs.get("area", 41253) / 41253)
    if not catalog.row_count:
        raise InputError(f"{schema.source} has no galaxies")
    validate_output_directory(output, export.find_external_files, overwrite, schema.files)
    if selected_format == "parquet":
        catalogs, suffix, config = {"galaxies": export.flatten_catalog(catalog)}, ".parquet", None
    else:
        require_columns(schema, "redshift")
        bands = export.select_bands(schema, surveys)
        suffix, config = (
            ".fits",
            export.build_gcr_config(schema, get_cosmology(schema), bands, output),
        )
        subsets = {
            "truth": export.convert_truth(_add_template_magnitudes(catalog, backend), bands),
            "auxmag": export.convert_auxiliary(catalog, bands),
        }
        catalogs = {export.FILE_STEMS[name]: subset for name, subset in subsets.items() if subset}
    export.write_pixels(
        catalogs, output, suffix, nside, config, overwrite=overwrite, inputs=schema.files
    )
    _log.info("Wrote %s", output)
