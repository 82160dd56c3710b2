"""The ``lens`` stage: trace rays through the lightcone's particles to each galaxy."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from addgals_gpu.arrays import convert_units, validate_number
from addgals_gpu.backend import Array, HostArray
from addgals_gpu.catalog import Catalog, Chunk, ChunkedCatalog, rechunk_rows
from addgals_gpu.errors import InputError
from addgals_gpu.io.files import validate_output_file
from addgals_gpu.lensing import sources
from addgals_gpu.photometry.lensed_shapes import (
    ALIGNMENT_COLUMNS,
    INTRINSIC_COLUMNS,
    LENSING_COLUMNS,
    SHAPE_COLUMNS,
    compute_lensed_shapes,
    list_lensing_inputs,
)
from addgals_gpu.photometry.rows import to_float32, validate_chunk
from addgals_gpu.simulation import Halos
from addgals_gpu.sky.coordinates import compute_radii, compute_unit_vectors
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.sky.footprints import Footprint
from addgals_gpu.stages.base import (
    SELECTED,
    CatalogExtent,
    CatalogStage,
    LightconeMatter,
    Option,
    OutputColumn,
    Summary,
    SweepEstimate,
    SweepResults,
    SweepStage,
)
from addgals_gpu.tiling.checkpoints import CheckpointStore, compute_digest, compute_file_digest
from addgals_gpu.tiling.resources import format_bytes

if TYPE_CHECKING:  # every run and stage imports this module, so the engine is imported on use
    from addgals_gpu.lensing.sweep import PlaneSweep

_TRACED_COLUMNS = *LENSING_COLUMNS, "rotation"
_OUTPUT_COLUMNS = {
    **dict.fromkeys(("ra_true", "dec_true"), OutputColumn(dtype=np.float64)),
    **dict.fromkeys(_TRACED_COLUMNS, OutputColumn()),
}
_LENSED_PREFIX = "lensed "  # of the stored ra and dec, which must not hide those of the input
_METHODS = "rays", "born"
_MAX_ALIGNMENT_AMPLITUDE = 100
_DEPTH_MARGIN_PER_REDSHIFT, _MAX_DEPTH_MARGIN = 0.2, 0.5  # mag; about 5 times the rms brightening

_log = logging.getLogger(__name__)


def _parse_redshifts(values: Any) -> list[float]:
    """Return the distinct redshifts in `values`: None, a number, text like ``0.5,1``, or a list."""
    items = [] if values is None else np.ravel(np.asarray(values, object)).tolist()
    items = [v for item in items for v in (item.split(",") if isinstance(item, str) else [item])]
    redshifts = (validate_number(item, "a map's redshift", positive=True) for item in items)
    return list({f"{redshift:g}": redshift for redshift in redshifts}.values())


def _find_shape_inputs(schema: Catalog) -> dict[str, str]:
    """Return the column of `schema` that supplies each of `INTRINSIC_COLUMNS`, if all have one."""
    is_lensed = bool(list_lensing_inputs(schema.columns))
    inputs = {
        name: name if name in schema or is_lensed else shape_name
        for name, shape_name in zip(INTRINSIC_COLUMNS, SHAPE_COLUMNS, strict=True)
    }
    if not (missing := [column for column in inputs.values() if column not in schema]):
        return inputs
    if unlensed := [name for name in SHAPE_COLUMNS if name in schema]:
        _log.warning(
            f"{schema.source} lacks {', '.join(missing)}, so these columns are not lensed: "
            + ", ".join(unlensed)
        )
    return {}


def _read_results(
    sweep: "PlaneSweep",
    columns: Sequence[str],
    footprint: Footprint,
    selects_rows: bool,
    index: int,
) -> tuple[Chunk, Summary]:
    """Return the traced `columns` of chunk `index`, and how far its galaxies are deflected."""
    chunk = sweep.read_chunk(index, columns)
    position, direction = chunk.pop("position"), compute_unit_vectors(chunk["ra"], chunk["dec"])
    distance, is_inside = compute_radii(position), footprint.contains(direction)
    chunk |= {_LENSED_PREFIX + name: chunk.pop(name) for name in ("ra", "dec")}
    chords = compute_radii(position - distance[:, None] * direction) / np.maximum(distance, 1e-300)
    summary = {"max_deflection": chords.max(), "outside_count": np.count_nonzero(~is_inside)}
    return chunk | {SELECTED: is_inside} if selects_rows else chunk, summary


@dataclass
class LensStage(SweepStage):
    """Adds the convergence, shear and magnification, and lenses the coordinates and shapes."""

    method: Annotated[str, Option("rays (multi-plane ray tracing) or born.")] = _METHODS[0]
    resolution: Annotated[
        float | None, Option("The pixel size in arcmin, by default from the particles.", "0.5")
    ] = None
    shell_width: Annotated[
        float | None, Option("The distance between lens planes, by default 25 Mpc/h.", "20")
    ] = None
    geometry: Annotated[str, Option("auto, field (flat grids) or sphere (harmonics).")] = "auto"
    alignment_amplitude: Annotated[
        float, Option("The amplitude of intrinsic alignments, in the NLA model.")
    ] = 0.0
    map_redshifts: Annotated[
        list[float] | None,
        Option("Write a convergence map for sources at this z.", "[0.5, 1]", "--map-redshift"),
    ] = None

    output_columns = _OUTPUT_COLUMNS  # `prepare` adds those that depend on the input
    accumulate_title = "Collecting the lensed galaxies"

    def __post_init__(self) -> None:
        self.method, self.geometry = str(self.method).lower(), str(self.geometry).lower()
        if self.method not in _METHODS:
            raise InputError(f"the lensing method must be rays or born, not {self.method!r}")
        self.resolution = convert_units(self.resolution, "the resolution", "arcmin")
        self.shell_width = convert_units(self.shell_width, "the shell width", "Mpc/h")
        amplitude = validate_number(self.alignment_amplitude, "the alignment amplitude")
        if abs(amplitude) > _MAX_ALIGNMENT_AMPLITUDE:
            raise InputError(
                f"the alignment amplitude must lie within ±{_MAX_ALIGNMENT_AMPLITUDE}, "
                f"not at {amplitude:g}"
            )
        self.alignment_amplitude, self._redshifts = amplitude, _parse_redshifts(self.map_redshifts)
        self._traced_columns = ["ra", "dec", *_TRACED_COLUMNS, *ALIGNMENT_COLUMNS * bool(amplitude)]
        self._selects_rows = False

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the particles' readers, which only `sweep` uses."""
        return {n: v for n, v in super().__getstate__().items() if n not in ("_plan", "_regions")}

    def resolve_limit(
        self, extent: CatalogExtent, limit: float | None, earlier_stages: Sequence[CatalogStage]
    ) -> float | None:
        """Reject a snapshot, and set the `depth_margin` for the redshifts of `extent`."""
        if extent.footprint is None:
            raise InputError(
                f"lensing requires a lightcone, but {extent.files[0]} is a snapshot; "
                "the key build makes one from it"
            )
        margin = min(_DEPTH_MARGIN_PER_REDSHIFT * extent.redshift_range[1], _MAX_DEPTH_MARGIN)
        self.depth_margin = math.ceil(100 * margin - 1e-6) / 100
        return limit

    def plan_run(self, matter: LightconeMatter, *, can_narrow: bool) -> LightconeMatter:
        """Widen the regions by the deflections, and select the galaxies by lensed position."""
        lensed, true = sources.plan_footprints(*matter[:2], can_narrow=can_narrow)
        self._selects_rows = not lensed.is_full
        regions = [replace(region, footprint=true) for region in matter.regions]
        return matter._replace(regions=regions, footprint=lensed)

    def attach_matter(self, matter: LightconeMatter, output: Path | None, overwrite: bool) -> None:
        """Plan the lens planes, and validate the maps' redshifts and paths."""
        from addgals_gpu.lensing.plan import plan_planes

        readers, regions = matter.readers, matter.regions
        self._cosmology, self._footprint = readers[0].cosmology, matter.footprint
        table = get_distance_table(self._cosmology)
        self._map_distances = table.compute_distance(self._redshifts).tolist()
        if (far := max(self._map_distances, default=0)) > (1 + 1e-6) * readers[-1].region.far:
            raise InputError(
                f"a map at z = {max(self._redshifts):g} requires the matter before it, but "
                f"{readers[-1].source} ends at "
                f"z = {table.compute_redshift(readers[-1].region.far):.5g}"
            )
        far = max(far / (1 + 1e-6), regions[-1].far)
        self._regions = [*regions[:-1], replace(regions[-1], far=far)]
        self._plan = plan_planes(
            readers,
            self._regions,
            backend=matter.backend,
            resolution=self.resolution,
            geometry=self.geometry,
            shell_width=self.shell_width,
            max_bytes=matter.max_bytes,
        )
        self._warn_about_edges()
        self._attrs = {"method": self.method, **self._plan.to_attrs()}
        files = [file for reader in readers for file in reader.streamed_files]
        # In a dry run, a lightcone that the run would build does not exist.
        inputs = (
            [reader.fingerprint for reader in readers],
            compute_file_digest(filter(Path.exists, files)),
        )
        self._map_digest = compute_digest([self._attrs, str(self._footprint), inputs])
        self.fingerprint = compute_digest([self.fingerprint, self._map_digest])
        self._validate_map_paths(output, overwrite, files)

    def _warn_about_edges(self) -> None:
        """Warn if the particles end within the smallest trusted angle of the footprint."""
        for reader, _, coverage, _ in self._plan.sources:
            margin = self._plan.min_angle / 60
            if not (
                coverage.buffer or coverage.footprint.covers_footprint(self._footprint, margin)
            ):
                _log.warning(
                    f"{reader.source} has no buffer of particles around its footprint, so the "
                    f"shear within about {margin:.2g} degrees of that edge is inaccurate; use "
                    "galaxies farther inside, or a lightcone with a buffer"
                )

    def _validate_map_paths(
        self, output: Path | None, overwrite: bool, inputs: Sequence[Path]
    ) -> None:
        """Name the maps after `output`. One that an interrupted run has written may be replaced."""
        self._map_files: list[tuple[Path, bool]] = []
        for redshift in self._redshifts:
            from addgals_gpu.io.convergence_maps import has_fingerprint

            assert output is not None
            path = output.with_name(f"{output.name}_kappa_z{redshift:g}.fits")
            can_replace = overwrite or has_fingerprint(path, self._map_digest)
            validate_output_file(path, overwrite=can_replace, inputs=[*inputs, *self.input_files])
            self._map_files.append((path, can_replace))

    def estimate_resources(self) -> SweepEstimate:
        """Return the memory and scratch space of the planes and the rays."""
        plan = self._plan
        summary = plan.format_summary()
        summary.setdefault("lensing memory", f"about {format_bytes(plan.memory_bytes)}")
        if self._map_files:
            summary["maps"] = ", ".join(str(path) for path, _ in self._map_files)
        return SweepEstimate(plan.memory_bytes, plan.scratch_bytes, summary)

    def prepare(self, catalog: ChunkedCatalog, halos: Sequence[Halos]) -> Catalog:
        """Declare the columns for `catalog`, and add the attribute ``lensing``."""
        self._schema = schema = catalog.schema
        self.accumulate_columns = sources.list_coordinate_columns(schema)
        derived = self._derive_columns(schema[list(self.accumulate_columns)].columns)
        self._derived_columns = [n for n in derived if n not in schema or n in _OUTPUT_COLUMNS]
        self._shape_inputs = _find_shape_inputs(schema)
        shapes = [*SHAPE_COLUMNS, *(name for name in INTRINSIC_COLUMNS if name not in schema)]
        self.required_columns = [*self.accumulate_columns, *self._shape_inputs.values()]
        self.output_columns = {
            **dict.fromkeys(("ra", "dec"), OutputColumn(dtype=np.float64)),
            **{
                name: OutputColumn(None, derived[name].shape[1:], derived[name].dtype)
                for name in self._derived_columns
            },
            **dict.fromkeys(
                (*self._traced_columns[2:], *shapes * bool(self._shape_inputs)), OutputColumn()
            ),
        }
        lensing = self._attrs | {"alignment_amplitude": self.alignment_amplitude}
        lensing["maps"] = [
            {"redshift": redshift, "file": path.name}
            for redshift, (path, _) in zip(self._redshifts, self._map_files, strict=True)
        ]
        attrs = schema.attrs | {"lensing": lensing}
        attrs.setdefault("cosmology", asdict(self._cosmology))
        if self._selects_rows:
            attrs |= {"footprint": str(self._footprint), "area": self._footprint.area}
        if stale := [n for n in ALIGNMENT_COLUMNS if n in schema and n not in self.output_columns]:
            _log.warning(f"the alignment amplitude is 0, so {' and '.join(stale)} are dropped")
        return replace(schema[[name for name in schema if name not in stale]], attrs=attrs)

    def _derive_columns(self, chunk: Chunk) -> Chunk:
        """Return the unlensed coordinates, of which the input may have only some."""
        columns = sources.compute_true_columns(chunk, self._cosmology)
        if "redshift" not in self._schema:
            distance = compute_radii(columns["position"])
            columns["redshift"] = get_distance_table(self._cosmology).compute_redshift(distance)
        return columns

    def sweep(
        self, catalog: ChunkedCatalog, chunk_size: int, store: CheckpointStore, prefix: str
    ) -> SweepResults:
        """Trace the rays to all galaxies of `catalog`, and write the maps."""
        from addgals_gpu.lensing.ray_grid import RayGrid
        from addgals_gpu.lensing.shells import iter_planes
        from addgals_gpu.lensing.sweep import MapRequest, PlaneSweep
        from addgals_gpu.lensing.tracing import RayTracer

        plan, distances = self._plan, np.asarray(self._plan.distances)
        _log.info(
            f"Lensing with {len(distances)} planes at a resolution of {plan.resolution:.3g} "
            f"arcmin; trust angles above {plan.min_angle:.3g} arcmin"
        )

        def create_tracer(state: HostArray | None) -> RayTracer:
            rays = RayGrid.enclose(self._regions[0].footprint, plan.grid.spacing)
            born = self.method == "born"
            return RayTracer(rays, self._cosmology, self.backend, born=born, state=state)

        sweep = PlaneSweep(store, prefix, (distances[1:] + distances[:-1]) / 2)
        chunks = catalog.iter_chunks(self.accumulate_columns, chunk_size)
        sweep.store_sources(map(self._compute_source_positions, rechunk_rows(chunks, chunk_size)))
        layouts = []
        if self._map_files:
            from addgals_gpu.io import convergence_maps as maps  # it imports astropy

            layout_class = maps.ImageLayout if plan.geometry_name == "field" else maps.HealpixLayout
            layouts = [layout_class(self._footprint, plan.resolution) for _ in self._map_files]
        requests = [
            MapRequest(distance, layout.iter_directions)
            for distance, layout in zip(self._map_distances, layouts, strict=True)
        ]
        with self.backend.report_out_of_memory("a larger --resolution (resolution)"):
            planes = partial(iter_planes, plan, store)
            sweep.trace_planes(create_tracer, planes, self.alignment_amplitude, requests)
        for index, (path, can_replace) in enumerate(self._map_files):
            keywords = {
                "ZSOURCE": (self._redshifts[index], "Redshift of the sources"),
                "METHOD": (self.method, "Ray tracing or the Born approximation"),
                "MINANGLE": (plan.min_angle, "[arcmin] Smallest trusted angle"),
                maps.FINGERPRINT_KEYWORD: (self._map_digest, "Hash of the particles and options"),
            }
            maps.write_map(path, layouts[index], sweep.read_map(index), keywords, can_replace)
            _log.info("Wrote %s", path)
        return partial(
            _read_results, sweep, self._traced_columns, self._footprint, self._selects_rows
        )

    def _compute_source_positions(self, chunk: Chunk) -> HostArray:
        columns = sources.compute_true_columns(chunk, self._cosmology)
        direction = compute_unit_vectors(columns["ra_true"], columns["dec_true"])
        # A source at the observer must still have a direction.
        return np.maximum(compute_radii(columns["position"]), 1e-9)[:, None] * direction

    def finalize(self, summaries: Iterator[Summary], schema: Catalog) -> Catalog:
        """Record the largest deflection, and report the galaxies that have left the footprint."""
        max_deflection, outside_count = 0.0, 0
        for summary in summaries:
            max_deflection = max(max_deflection, 60 * math.degrees(summary["max_deflection"]))
            outside_count += int(summary["outside_count"])
        if outside_count and not self._selects_rows:
            _log.info(
                f"{outside_count:,} galaxies now lie outside the footprint, by up to "
                f"{max_deflection:.2g} arcmin; they remain in the catalogue"
            )
        lensing = schema.attrs["lensing"] | {"max_deflection": round(max_deflection, 3)}
        return replace(schema, attrs=schema.attrs | {"lensing": lensing})

    def preprocess(self, chunk: Chunk, first_row: int) -> Chunk:
        """Return the coordinates, and the inputs of the lensed shapes."""
        derived = self._derive_columns({name: chunk[name] for name in self.accumulate_columns})
        inputs = {name: derived[name] for name in self._derived_columns}
        inputs |= {name: chunk[_LENSED_PREFIX + name] for name in ("ra", "dec")}
        for name, column in self._shape_inputs.items():
            if column not in self.computed_columns:
                validate_chunk({name.removesuffix("_true"): chunk[column]}, self._schema, first_row)
            inputs[name] = to_float32(chunk[column])
        if self._shape_inputs:
            inputs |= {name: to_float32(chunk[name]) for name in list_lensing_inputs(chunk)}
        return inputs

    def transform(self, chunk: dict[str, Array]) -> dict[str, Array]:
        """Return the lensed shapes, if the galaxies have any. `sweep` gives the other columns."""
        return compute_lensed_shapes(chunk) if "size_true" in chunk else {}
