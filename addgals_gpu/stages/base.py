"""`CatalogStage`, and the declarations of a stage's options and columns. See docs/stages.md."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, Self, get_args, get_origin

import numpy as np

from addgals_gpu.backend import Array, Backend
from addgals_gpu.catalog import Catalog, Chunk, ChunkedCatalog, Label
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.simulation import Halos
from addgals_gpu.tiling.checkpoints import CheckpointStore, compute_digest, compute_file_digest

if TYPE_CHECKING:
    from addgals_gpu.sky.footprints import Footprint
    from addgals_gpu.sky.regions import LightconeReader, Region

SELECTED = "is selected"
"""The boolean column by which `CatalogStage.accumulate` selects rows. It is never written."""

Summary = Mapping[str, Any]
"""The arrays and numbers, by name, that one chunk contributes to a stage's global tables."""

SweepResults = Callable[[int], tuple[Chunk, Summary]]
"""A picklable function from a chunk's index to its per-row columns and its summary."""


class Option(NamedTuple):
    """The description of a stage's parameter, as in ``Annotated[float, Option("...")]``."""

    help: str = ""
    example: str = ""  # YAML text for the configuration template, which otherwise shows the default
    flag: str = ""  # the command-line spelling, if it differs from the parameter's name


class OutputColumn(NamedTuple):
    """A column that a stage writes."""

    label: Label | None = None  # None for a column of `catalog.LABELS`
    shape: tuple[int, ...] = ()  # of one row
    dtype: Any = np.float32


class CatalogExtent(NamedTuple):
    """The volume that a run is about to populate."""

    cosmology: Cosmology
    redshift_range: tuple[float, float]  # a snapshot's redshift, twice
    footprint: "Footprint | None"  # None for a snapshot
    files: tuple[Path, ...] = ()  # of the particles, for error messages


class CatalogStage(ABC):
    """A step that adds columns to a galaxy catalogue, and may select its rows.

    The driver calls `prepare`; then, if there are `accumulate_columns`, `accumulate` on each chunk
    and `finalize`; then `preprocess` and `transform` on each chunk. Chunks may go to threads or to
    pickled copies of the stage in any order, so only `prepare` and `finalize` may assign
    attributes. Device arrays and search trees belong in a `functools.cached_property`, which is not
    pickled: each worker builds its own.

    Each chunk has the column `photometry.rows.COUNTER`, the int64 counters for a `RandomStream`.
    `accumulate` and `preprocess` receive host arrays, except that `computed_columns` may still be
    on the backend.
    """

    required_columns: Sequence[str] = ()
    """The input columns that `preprocess` and `transform` read."""

    accumulate_columns: Sequence[str] = ()
    """The input columns that `accumulate` reads. Without any, that pass is skipped."""

    output_columns: Mapping[str, OutputColumn] = {}
    """The columns that the stage writes, from `accumulate`, `preprocess` or `transform`."""

    input_files: Sequence[Path] = ()
    """The files that the options name. No output replaces them, and a resumed run checks them."""

    requires_halos: ClassVar[bool] = False
    """Whether `prepare` uses its `halos`, which gives the command the option ``--halos``."""

    unused_seed_reason = ""
    """Why these options draw no random numbers, if so. The command then rejects ``--seed``."""

    is_expensive: ClassVar[bool] = False
    """Whether `transform` costs more than to write its result, which a run then checkpoints."""

    depth_margin = 0.0
    """By how many magnitudes the stage may brighten a galaxy. Later limits populate deeper."""

    accumulate_title: ClassVar[str] = "Scanning the galaxies"
    transform_title: ClassVar[str] = "Computing the galaxies' columns"

    backend: Backend  # the driver sets it before `prepare`
    computed_columns: Collection[str] = ()  # likewise: the outputs of earlier stages of this pass
    fingerprint = ""  # `create_stage` sets it from the source, the options and `input_files`

    @classmethod
    def get_factory(cls) -> Callable[..., Self]:
        """Return the callable whose parameters are the stage's options.

        That is the class method ``from_options`` if the stage has one, and otherwise the class.
        """
        return getattr(cls, "from_options", cls)

    def resolve_limit(
        self, extent: CatalogExtent, limit: float | None, earlier_stages: Sequence["CatalogStage"]
    ) -> float | None:
        """Return the magnitude limit to populate `extent` to, or reject it before any work is done.

        `limit` is a snapshot's ``mag_limit`` or a lightcone's ``apparent_limit``, or None.
        """
        return limit

    @classmethod
    def remove_stale_outputs(cls, schema: Catalog, changed_columns: Collection[str]) -> Catalog:
        """Return `schema` without this stage's outputs, if they depend on `changed_columns`."""
        required = set(cls.required_columns)
        if required.isdisjoint(changed_columns) or not required <= {*schema, *changed_columns}:
            return schema
        return schema[[name for name in schema if name not in cls.output_columns]]

    def prepare(self, catalog: ChunkedCatalog, halos: Sequence[Halos]) -> Catalog:
        """Validate the input `catalog`, and return its schema with the stage's attributes.

        `halos` has one list for each simulation; of a box, only the hosts, without properties. This
        method may refine the declared columns.
        """
        return catalog.schema

    def accumulate(self, chunk: Chunk, first_row: int) -> tuple[Chunk, Summary]:
        """Return per-row columns, and a summary for `finalize`, of `chunk`, on any device.

        The driver stores the columns and adds them to the chunk that `preprocess` receives. If one
        is `SELECTED`, the rows where it is false are dropped first.
        """
        raise NotImplementedError(f"{type(self).__name__} has accumulate_columns but no accumulate")

    def finalize(self, summaries: Iterator[Summary], schema: Catalog) -> Catalog:
        """Build global tables from the `summaries` in row order, and return the output `schema`."""
        return schema

    def preprocess(self, chunk: Chunk, first_row: int) -> Chunk:
        """Return the arrays to upload for `transform`, after any work that requires the host."""
        return chunk

    @abstractmethod
    def transform(self, chunk: dict[str, Array]) -> dict[str, Array]:
        """Return the output columns of `chunk`, whose arrays are on the backend.

        A row's result must not depend on the other rows of `chunk`.
        """

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }


class SweepStage(CatalogStage):
    """A stage that reads the lightcone's particles, and all galaxies in order of distance.

    Its `sweep` replaces `accumulate`. No earlier stage of a run may select rows.
    """

    @abstractmethod
    def plan_run(self, matter: "LightconeMatter", *, can_narrow: bool) -> "LightconeMatter":
        """Return `matter` with the regions that a run must populate, and its output's footprint.

        `can_narrow` permits a smaller footprint than that of `matter`.
        """

    @abstractmethod
    def attach_matter(
        self, matter: "LightconeMatter", output: Path | None, overwrite: bool
    ) -> None:
        """Validate `matter`, and the paths of any files that are written beside `output`."""

    @abstractmethod
    def estimate_resources(self) -> "SweepEstimate":
        """Return what `sweep` requires, after `attach_matter`."""

    @abstractmethod
    def sweep(
        self, catalog: ChunkedCatalog, chunk_size: int, store: CheckpointStore, prefix: str
    ) -> SweepResults:
        """Process the `accumulate_columns` of `catalog`, and return a reader of the results.

        The names of its records start with `prefix`. It resumes from those that `store` has.
        """


class LightconeMatter(NamedTuple):
    """The particles of joined simulations, nearest first, and the resources for reading them."""

    readers: Sequence["LightconeReader"]
    regions: Sequence["Region"]  # of the galaxies, one for each reader
    footprint: "Footprint"  # of the output
    backend: Backend
    max_bytes: float


class SweepEstimate(NamedTuple):
    """The resources of a `SweepStage`, and its lines in the summary of a dry run."""

    memory_bytes: float
    scratch_bytes: float
    summary: dict[str, str]


def list_options(stage_class: type[CatalogStage]) -> list[tuple[inspect.Parameter, Option]]:
    """Return each parameter of a stage's factory, with its bare type, and its description."""
    options, signature = [], inspect.signature(stage_class.get_factory(), eval_str=True)
    for parameter in signature.parameters.values():
        annotation, option = parameter.annotation, Option()
        if get_origin(annotation) is Annotated:
            annotation, option = get_args(annotation)
        options.append((parameter.replace(annotation=annotation), option))
    return options


def create_stage(stage_class: type[CatalogStage], **options: Any) -> CatalogStage:
    """Return a stage with the given `options`. Those that its factory lacks are left out.

    So callers can always pass ``seed`` and ``hints``, which are not keys of a stage's section.
    """
    names = {parameter.name for parameter, _ in list_options(stage_class)}
    options = {name: value for name, value in options.items() if name in names}
    stage = stage_class.get_factory()(**options)
    file_digest = compute_file_digest(filter(Path.exists, stage.input_files))
    source = Path(inspect.getfile(stage_class)).read_text("utf-8")
    stage.fingerprint = compute_digest([stage_class.__qualname__, source, options, file_digest])
    return stage
