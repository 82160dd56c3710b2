"""The registered stages. A stage's module is imported only when the stage is used."""

import pkgutil
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from addgals_gpu.stages.base import CatalogStage


class StageEntry(NamedTuple):
    """The registration of one stage."""

    class_path: str  # module:class
    summary: str  # for `addgals --help` and the configuration template
    requires: tuple[str, ...] = ()  # earlier stages, which this one enables in a run
    command: str = ""  # if it differs from the section's name

    def load_class(self) -> "type[CatalogStage]":
        """Import the stage's class."""
        return pkgutil.resolve_name(self.class_path)


STAGES = {
    "seds": StageEntry(
        "addgals_gpu.stages.seds:SedStage",
        "Assign each galaxy an SED by its magnitude and environment.",
    ),
    "shapes": StageEntry(
        "addgals_gpu.stages.shapes:ShapeStage",
        "Draw each galaxy's size, ellipticity and profile.",
        requires=("seds",),
    ),
    "lensing": StageEntry(
        "addgals_gpu.stages.lens:LensStage",
        "Lens a lightcone's galaxies with its particles.",
        command="lens",
    ),
    "observe": StageEntry(
        "addgals_gpu.stages.observe:ObservationStage",
        "Add magnitudes and fluxes, with a survey's noise.",
        requires=("seds",),
    ),
    "photo_z": StageEntry(
        "addgals_gpu.stages.photoz:PhotoZStage",
        "Estimate photometric redshifts, and assign tomographic bins.",
        requires=("observe",),
        command="photoz",
    ),
}
"""The stages in the order of a run. Each key names a configuration section and its command."""
