"""Time friends-of-friends, alone and against its peers."""

import math
import tempfile
from functools import partial
from pathlib import Path

import numba
import numpy as np

import addgals_gpu as ag
from addgals_gpu.backend import HostArray
from addgals_gpu.demo.files import write_snapshot
from bench.peers import label_with_kdcount
from bench.tools import (
    NOT_INSTALLED,
    draw_halo_cloud,
    format_ratio,
    replicate_box,
    select_size,
    start_table,
    time_call,
    time_peer,
    time_python,
)


def _link_cpu(points: HostArray, length: float, box_size: float | None) -> HostArray:
    return ag.friends_of_friends(points, length, box_size=box_size, backend="cpu")


def _link_pyfof(points: HostArray, length: float) -> list[list[int]]:
    import pyfof

    return pyfof.friends_of_friends(points, length)


def _label_members(groups: list[list[int]]) -> HostArray:
    """Return each point's group index, from each group's list of point indices."""
    group_index = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    return group_index[np.argsort(np.concatenate(groups))]


def _link_halotools(points: HostArray, box_size: float) -> HostArray:
    from halotools.mock_observables import FoFGroups

    threads = numba.get_num_threads()
    return FoFGroups(points, 0.2, 0.2, period=box_size, num_threads=threads).group_ids


def _format_agreement(labels: HostArray, reference: HostArray | None) -> str:
    """Format the fraction of the points whose groups start at the same point."""
    if reference is None:
        return NOT_INSTALLED
    firsts = (
        np.unique(array, return_index=True, return_inverse=True) for array in (labels, reference)
    )
    return f"{np.equal(*(first[group] for _, first, group in firsts)).mean():.4%}"


def benchmark_friends(data: Path) -> None:
    """Link real snapshots at b = 0.2. pyfof is not periodic; halotools links within cylinders."""
    add_row = start_table(
        "Friends-of-friends",
        ["particles", "ours, s", "kdcount", "same group", "pyfof", "same group", "halotools"],
    )
    for name in "low/snapdir_003", "high/positions_z0.00.hdf5":
        particles = ag.read_particles(data / "nbody" / name, velocities=False)
        points, box_size = particles.position, particles.box_size
        length = 0.2 * box_size / math.cbrt(len(points))
        seconds, labels = time_call(_link_cpu, points, length, box_size)
        kdcount_seconds, kdcount_labels = time_peer(
            "kdcount", label_with_kdcount, points, length, box_size
        )
        pyfof_seconds, members = time_peer("pyfof", _link_pyfof, points.astype(np.float64), length)
        pyfof_labels = None if members is None else _label_members(members)
        # halotools stores every linked pair, which for the larger snapshot takes many gigabytes.
        halotools_cell = ""
        if len(points) < 1e6:
            peer = time_peer("halotools.mock_observables", _link_halotools, points, box_size)
            halotools_cell = format_ratio(peer[0], seconds)
        add_row(
            f"{len(points):,}",
            seconds,
            format_ratio(kdcount_seconds, seconds),
            _format_agreement(labels, kdcount_labels),
            format_ratio(pyfof_seconds, seconds),
            _format_agreement(_link_cpu(points, length, None), pyfof_labels),
            halotools_cell,
        )


def benchmark_friends_shapes(_: Path) -> None:
    """Measure nanoseconds per point, for inputs of several kinds and sizes."""
    sizes, rng = select_size((16, 64, 200), tiny=(8, 16)), np.random.default_rng(0)
    add_row = start_table(
        "Friends-of-friends, ns per point", ["input", "b", *(f"{n}³" for n in sizes)]
    )
    shapes = {
        "uniform": lambda n: rng.random((n**3, 3), np.float32) * n,
        "halos": lambda n: draw_halo_cloud(n**3, n),
        "halos, float64": lambda n: draw_halo_cloud(n**3, n) * (1 - 1e-9 * rng.random((n**3, 3))),
        "lattice": lambda n: np.indices((n,) * 3, np.float32).reshape(3, -1).T.copy(),
        "coincident": lambda n: np.ones((n**3, 3), np.float32),
    }
    for name, draw_points in shapes.items():
        clouds = {n: draw_points(n) for n in sizes}
        for b in (0.2, 1.0) if name in ("uniform", "lattice") else (0.2,):
            cells = [round(1e9 * time_call(_link_cpu, clouds[n], b, n)[0] / n**3) for n in sizes]
            add_row(name, b, *cells)


def benchmark_fof(data: Path) -> None:
    """Time groups with their properties: in memory, and as a command from file to file."""
    headings = ["particles", "tiles", "labels, s"]
    for name in "find_groups", "command":
        headings += f"{name}, s", f"{name} without particle features, s"
    add_row = start_table("addgals fof", headings)
    small = ag.read_particles(data / "nbody/low/snapdir_003")
    with tempfile.TemporaryDirectory() as directory:
        snapshot, output = Path(directory, "snapshot.hdf5"), Path(directory, "groups.h5")
        for copies, tiles_per_axis in select_size([(1, 1), (3, 1), (3, 2)], tiny=[(2, 2)]):
            write_snapshot(particles := replicate_box(small, copies), snapshot)
            size = particles.box_size / tiles_per_axis
            command = "-m", "addgals_gpu", "fof", snapshot, "--backend", "cpu", "--overwrite"
            arguments = *command, "--tile-size", size, "-o", output
            find_groups = partial(ag.find_groups, particles, tile_size=size, backend="cpu")
            add_row(
                f"{len(particles):,}",
                tiles_per_axis**3,
                time_call(_link_cpu, particles.position, 0.2, particles.box_size)[0],
                time_call(find_groups)[0],
                time_call(find_groups, particle_features=False)[0],
                time_python(*arguments),
                time_python(*arguments, "--no-particle-features"),
            )
