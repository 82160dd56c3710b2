"""The public function that adds photometric redshifts to a catalogue."""

from typing import Any

from addgals_gpu import defaults
from addgals_gpu.backend import Backend, get_backend
from addgals_gpu.catalog import Catalog
from addgals_gpu.io.hint_validation import require_hints_used
from addgals_gpu.io.hints import NO_HINTS, Hints
from addgals_gpu.pipeline.stages import open_input_galaxies
from addgals_gpu.stages.driver import apply_stages
from addgals_gpu.stages.photoz import DEFAULT_BIN_COUNT, DEFAULT_TRAINING_SIZE, PhotoZStage


def estimate_photo_z(
    galaxies: Any,
    *,
    bands: Any = (),
    training_size: int = DEFAULT_TRAINING_SIZE,
    bins: Any = DEFAULT_BIN_COUNT,
    seed: int = defaults.SEED,
    hints: Hints = NO_HINTS,
    backend: str | Backend = "auto",
) -> Catalog:
    """Return `galaxies` with ``redshift_phot``, ``redshift_phot_err`` and ``tomographic_bin``.

    The estimate uses all noisy fluxes, or those of `bands`, which names bands or surveys. Up to
    `training_size` other galaxies train it, never the galaxy itself. `bins` is a count of equally
    populated bins, or their edges; ``.tables["nz"]`` has each bin's true redshift distribution.
    `hints` supply what `galaxies` does not declare. For plain arrays, use `train_photo_z`.
    """
    stage = PhotoZStage(bands, training_size, bins, seed)
    with require_hints_used(hints):
        catalog = open_input_galaxies(galaxies, hints, reads_halos=False)
    return apply_stages([stage], catalog, get_backend(backend)).collect()
