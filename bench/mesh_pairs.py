"""Simulate resolution pairs: ``python -m bench.mesh_pairs DIRECTORY [--side 512] [--seeds 1 2]``.

DIRECTORY receives the groups of both runs at each of `REDSHIFTS`, and its subdirectory
``particles`` their positions at z = 0. Runs whose files exist are skipped.
"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import addgals_gpu as ag
from addgals_gpu import defaults
from addgals_gpu.backend import Backend, get_backend
from addgals_gpu.correction.compatibility import get_header_value
from addgals_gpu.demo.pairs import STEP_COUNT, iter_resolved_snapshots
from addgals_gpu.demo.particle_mesh import COSMOLOGY
from bench.tools import select_size

REDSHIFTS = 1.0, 0.5, 0.0  # in the order of the simulation
RESOLUTIONS = "low", "high"
_STEP_COUNTS = 98, 196, 294, 392  # all have a step at each multiple of 0.01 in the scale factor

type HaloPair = tuple[ag.Halos, ag.Halos]


@dataclass(frozen=True)
class PairStore:
    """The files of pairs of (`size` / 2)³ and `size`³ particles. Missing ones are created."""

    directory: Path
    size: int
    backend: Backend
    snapshot_directory: Path | None = None
    step_counts: tuple[int, ...] = (STEP_COUNT, STEP_COUNT)  # for each of `RESOLUTIONS`

    def _get_step_count(self, resolution: str) -> int:
        return self.step_counts[RESOLUTIONS.index(resolution)]

    def _get_run_name(self, seed: int, resolution: str) -> str:
        return f"pair{self.size}_seed{seed}_{resolution}_steps{self._get_step_count(resolution)}"

    def _get_path(self, seed: int, redshift: float, resolution: str) -> Path:
        return self.directory / f"{self._get_run_name(seed, resolution)}_z{redshift}.h5"

    def _get_particle_path(self, seed: int, resolution: str) -> Path:
        return self.directory / "particles" / f"{self._get_run_name(seed, resolution)}.npy"

    def _iter_snapshots(self, seed: int, resolution: str) -> Iterator[ag.Particles]:
        size = self.size // 2 if resolution == "low" else self.size
        if self.snapshot_directory is None:
            yield from iter_resolved_snapshots(
                size,
                self.size,
                seed,
                redshifts=[1 / round(1 / (1 + redshift), 2) - 1 for redshift in REDSHIFTS],
                step_count=select_size(self._get_step_count(resolution), tiny=12),
                backend=self.backend,
            )
            return
        for redshift in REDSHIFTS:
            path = self.snapshot_directory / f"seed{seed}_z{redshift}_{resolution}.hdf5"
            if len(particles := ag.read_particles(path)) != size**3:
                raise SystemExit(f"{path} has {len(particles):,} particles, not {size}³")
            yield particles

    def create_run(self, seed: int, resolution: str) -> None:
        """Store the groups of one run, and as many of its particles as the low resolution has."""
        paths = [self._get_path(seed, redshift, resolution) for redshift in REDSHIFTS]
        if all(path.exists() for path in paths):
            return
        (particle_path := self._get_particle_path(seed, resolution)).parent.mkdir(
            parents=True, exist_ok=True
        )
        start, is_low = time.perf_counter(), resolution == "low"
        for particles, path in zip(self._iter_snapshots(seed, resolution), paths, strict=True):
            self.backend.release_memory()
            min_members = defaults.MIN_GROUP_MEMBERS if is_low else defaults.MATCH_MIN_MEMBERS
            halos = ag.find_groups(
                particles, min_members=min_members, particle_features=is_low, backend=self.backend
            )
            if path == paths[-1]:
                # A regular subset of the lattice would have less shot noise than a random one.
                rng = np.random.default_rng(seed)
                rows = (
                    slice(None) if is_low else rng.integers(8, size=len(particles), dtype="u1") == 0
                )
                np.save(particle_path, particles.position[rows])
            ag.write_halos(halos if is_low else replace(halos, properties={}), path, overwrite=True)
            print(f"{path}: {len(halos):,} groups, {time.perf_counter() - start:.0f} s", flush=True)

    def read_pair(self, seed: int, redshift: float) -> HaloPair:
        """Return the low-resolution and the high-resolution groups."""
        for resolution in RESOLUTIONS:
            self.create_run(seed, resolution)
        low, high = (ag.read_halos(self._get_path(seed, redshift, name)) for name in RESOLUTIONS)
        return low, high

    def read_particles(self, seed: int, resolution: str) -> ag.Particles:
        """Return the stored positions at z = 0, with zero velocities."""
        box_size = get_header_value(self.read_pair(seed, 0.0)[0], "box_size")
        position = np.load(self._get_particle_path(seed, resolution))
        return ag.Particles(
            position=position,
            velocity=np.zeros_like(position),
            particle_mass=COSMOLOGY.mean_density * box_size**3 / len(position),
            box_size=box_size,
            redshift=0.0,
            cosmology=COSMOLOGY,
        )


def create_pair_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser of the arguments of `open_pair_store`."""
    parser, size = argparse.ArgumentParser(description=description), select_size(512, tiny=64)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--side", type=int, default=size, help="high-resolution particles per axis")
    parser.add_argument("--backend", choices=["auto", "cpu", "gpu"], default="auto")
    parser.add_argument(
        "--steps",
        type=int,
        nargs=2,
        choices=_STEP_COUNTS,
        default=[STEP_COUNT, STEP_COUNT],
        help="time steps of the low-resolution and of the high-resolution run",
    )
    parser.add_argument(
        "--snapshots",
        type=Path,
        help="read files such as seed1_z0.5_low.hdf5 instead of simulating",
    )
    return parser


def open_pair_store(arguments: argparse.Namespace) -> PairStore:
    """Return the store that the `arguments` of `create_pair_parser` specify."""
    backend = get_backend(arguments.backend)
    steps = tuple(arguments.steps)
    return PairStore(arguments.directory, arguments.side, backend, arguments.snapshots, steps)


def main() -> None:
    """Create the pairs that the command line requests."""
    parser = create_pair_parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    store = open_pair_store(arguments := parser.parse_args())
    for seed in arguments.seeds:
        for resolution in RESOLUTIONS:
            store.create_run(seed, resolution)


if __name__ == "__main__":
    main()
