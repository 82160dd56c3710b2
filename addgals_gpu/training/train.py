"""Train a model on one snapshot or many (Wechsler et al., §3.1, §3.3 and appendix B)."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from addgals_gpu import defaults
from addgals_gpu.arrays import validate_number
from addgals_gpu.backend import Backend, get_backend
from addgals_gpu.catalog import Catalog
from addgals_gpu.cosmology import EPOCH_TOLERANCE, group_by_epoch
from addgals_gpu.errors import InputError
from addgals_gpu.model.definition import Model
from addgals_gpu.model.luminosity import validate_magnitude_limit
from addgals_gpu.simulation import Halos, Particles, validate_type
from addgals_gpu.training.samples import TrainingSample, measure_sample, validate_training_catalog

TrainingInput = tuple[Particles, Catalog] | tuple[Particles, Catalog, Halos | None]

# Below, a galaxy's own halo sets its R_delta; above, a cluster's surroundings dominate it.
_MIN_DELTA_MASS, _MAX_DELTA_MASS = 1e13, 6e13


def train(
    snapshots: Iterable[TrainingInput],
    *,
    mag_limit: float | None = None,
    delta_mass: float = defaults.DELTA_MASS,
    particle_mass: float | None = None,
    backend: str | Backend = "auto",
) -> Model:
    """Fit a model to `snapshots`, each ``(particles, galaxies)`` or that tuple with its halos.

    The galaxies come from `sham`, or are any catalogue of ``position`` and ``mag_r`` with its
    halos. Catalogues of one epoch are pooled, and consecutive ones with the same particles share
    their measurement. `snapshots` may be a generator, since no snapshot is retained.

    `mag_limit` is the M_r - 5 log h to which the catalogues are complete; by default, where their
    satellites start to be missing. Fainter galaxies are extrapolated. `delta_mass` is M_delta in
    Msun/h. The particles are thinned at random to `particle_mass` in Msun/h (the option
    ``--thin-to-mass``), by default `delta_mass` / 2000. `backend` is ``"auto"``, ``"cpu"`` or
    ``"gpu"``.
    """
    mag_limit = None if mag_limit is None else validate_magnitude_limit(mag_limit)
    delta_mass = validate_number(delta_mass, "M_delta", unit="Msun/h")
    if not _MIN_DELTA_MASS <= delta_mass <= _MAX_DELTA_MASS:
        raise InputError(
            f"M_delta must be from {_MIN_DELTA_MASS:g} to {_MAX_DELTA_MASS:g} Msun/h, "
            f"not {delta_mass:g}"
        )
    if particle_mass is not None:
        name = "--thin-to-mass (particle_mass=)"
        particle_mass = validate_number(particle_mass, name, positive=True, unit="Msun/h")
    backend, samples = get_backend(backend), []
    inputs = map(_validate_input, snapshots if isinstance(snapshots, Iterable) else [None])
    for particles, group in itertools.groupby(inputs, lambda item: item[0]):
        catalogs = [validate_training_catalog(p, c, h, mag_limit, backend) for p, c, h in group]
        with backend.report_out_of_memory("a larger --thin-to-mass"):
            samples.append(measure_sample(particles, catalogs, delta_mass, particle_mass, backend))
        del particles, group  # noqa: B031 (both would keep the snapshot in memory)
    if not samples:
        raise InputError("training needs at least one snapshot")

    from addgals_gpu.training.model_fit import fit_model

    backend.release_memory()  # JAX has its own memory pool
    with backend.report_out_of_memory():
        return fit_model(_build_epochs(samples), delta_mass, backend)


def _validate_input(snapshot: Any) -> Any:
    """Return one of the snapshots of `train` as (particles, galaxies, halos or None)."""
    if not isinstance(snapshot, tuple | list) or len(snapshot) not in (2, 3):
        raise InputError("snapshots must be a list of (particles, galaxies[, halos])")
    validate_type(snapshot[0], Particles, "particles", "read_particles")
    return (*snapshot, None)[:3]


def _build_epochs(samples: Sequence[TrainingSample]) -> list[list[TrainingSample]]:
    """Group `samples` in order of redshift, and cut each epoch at the brightest of its limits."""
    for sample in samples:
        cosmology = samples[0].cosmology.fill_unspecified(sample.cosmology)
        if difference := cosmology.find_difference(sample.cosmology, compare_h=False):
            name, expected, actual = difference
            raise InputError(
                f"the snapshot of {sample.source} has {name} = {actual:.4g}, but that of "
                f"{samples[0].source} has {expected:.4g}: a model has one cosmology"
            )
    epochs = group_by_epoch(samples, EPOCH_TOLERANCE)
    limits = [min(sample.limit for sample in epoch) for epoch in epochs]
    return [[s.select_brighter(m) for s in epoch] for epoch, m in zip(epochs, limits, strict=True)]
