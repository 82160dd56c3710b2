"""Test cases for every kernel, at any size. The doctor checks them, and `bench/` times them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator, default_rng

from addgals_gpu.backend import CPU_BACKEND, Array, Backend, HostArray, to_host
from addgals_gpu.correction.forests import Forest
from addgals_gpu.density.cell_counts import Mesh
from addgals_gpu.density.matching import match_density
from addgals_gpu.density.neighbors import kth_neighbor_distance
from addgals_gpu.doctor import brute_force
from addgals_gpu.doctor.angular_cases import build_angular_cases
from addgals_gpu.doctor.field_cases import build_field_case
from addgals_gpu.doctor.gravity_cases import build_gravity_cases
from addgals_gpu.doctor.photometry_cases import build_photometry_cases
from addgals_gpu.doctor.ray_cases import build_ray_case
from addgals_gpu.doctor.ring_cases import build_ring_case
from addgals_gpu.galaxies.placement import create_tie_stream, draw_galaxies, place_galaxies
from addgals_gpu.halos.fof import friends_of_friends
from addgals_gpu.halos.membership import SphereIndex
from addgals_gpu.photometry.bands import TEMPLATE_COUNT
from addgals_gpu.sky.footprints import SkyRange
from addgals_gpu.sky.layers import LayerIndex
from addgals_gpu.sky.transforms import BoxCopies, Zone
from addgals_gpu.stats.fourier import power_spectrum
from addgals_gpu.stats.pairs import pair_counts
from addgals_gpu.tiling.grid import Grid
from addgals_gpu.tiling.partition import compute_tie_hashes
from cpu_fallback.crowding import CellGrid
from cpu_fallback.fluxes import BANDS_PER_TABLE


class KernelCase(NamedTuple):
    """One call. Tolerances are relative to each value, or to the largest if `relative_to_max`."""

    name: str
    inputs: tuple[HostArray, ...]  # the last has a row for each unit of work
    run: Callable[..., Array]  # receives `inputs` as backend arrays, and `backend`
    compute_expected: Callable[[], HostArray]  # by brute force
    cpu_tolerance: float = 0  # against brute force
    gpu_tolerance: float = 0  # against the CPU
    relative_to_max: bool = False


_Cases = Iterator[KernelCase]


def build_cases(points: HostArray, box_size: float) -> list[KernelCase]:
    """Return the cases for `points`, at least several hundred, in a periodic box of `box_size`."""
    builders = [_build_distance_cases, _build_matching_cases, _build_halo_cases, _build_copy_cases]
    builders += _build_tile_cases, _build_pair_cases, _build_mesh_cases, _build_table_cases
    return [case for build in builders for case in build(points, box_size, default_rng(0))]


def _build_distance_cases(points: HostArray, box_size: float, rng: Generator) -> _Cases:
    search = partial(kth_neighbor_distance, box_size=box_size)
    exact = partial(brute_force.find_kth_distances, points, box_size=box_size)
    for k in 30, 111, 538:
        if k < len(points):
            run = partial(search, k=k)
            yield KernelCase(
                f"R_delta, k = {k}", (points,), run, partial(exact, points, k + 1), 1e-6
            )
    k, queries = min(30_400, len(points) // 4), rng.choice(points, min(len(points) // 8, 10_000))

    def search_queries(points: Array, queries: Array, backend: Backend) -> Array:
        return search(points, k, queries=queries, backend=backend)

    yield KernelCase(
        "R_delta, large k", (points, queries), search_queries, partial(exact, queries, k), 1e-6
    )


def _build_tile_cases(points: HostArray, box_size: float, rng: Generator) -> _Cases:
    grid, margin = Grid(0, box_size, 4, periodic=True), box_size / 50
    centers, half_size = grid.get_centers(np.arange(len(grid))), grid.tile_size / 2

    def find_rows(center: HostArray, half_size: float) -> HostArray:
        offsets = np.abs(points - center)
        return np.flatnonzero(np.minimum(offsets, box_size - offsets).max(axis=1) < half_size)

    def sort_serially() -> HostArray:
        tiles = [find_rows(center, half_size) for center in centers]
        padded = [find_rows(center, half_size + margin) for center in centers]
        return np.concatenate([*tiles, *map(np.setdiff1d, padded, tiles)])

    def sort_points(points: Array, backend: Backend) -> Array:
        return grid.sort_points(points, margin)[1]

    def select_points(points: Array, backend: Backend) -> Array:
        return backend.xp.flatnonzero(grid.is_in_cuboid(points, centers[0], box_size / 3))

    yield KernelCase("Sorting into tiles", (points,), sort_points, sort_serially)
    exact = partial(find_rows, centers[0], box_size / 3)
    yield KernelCase("Points in a cuboid", (points,), select_points, exact)

    def count_points(points: Array, backend: Backend) -> Array:
        return Mesh(32 / box_size, 32).count_points(points, np.zeros(3), np.full(3, 32), backend)

    def count_serially() -> HostArray:
        return np.histogramdd(points.astype(float) * (32 / box_size), [np.arange(33)] * 3)[0]

    yield KernelCase("Counts in cells", (points,), count_points, count_serially)


def _build_copy_cases(points: HostArray, box_size: float, rng: Generator) -> _Cases:
    shifts = box_size * (np.indices((2, 2, 2)).reshape(3, -1).T - 0.9)
    edges, north = box_size * np.array([0.1, 0.5, 0.8, 1]), SkyRange(dec=(0, 90))
    rotation = np.linalg.qr(rng.normal(size=(3, 3)))[0].astype(np.float32).astype(np.float64)
    zone = Zone(0.3 * box_size, 0.9 * box_size, rotation, np.zeros(3))
    box_copies = BoxCopies.from_zones([zone], [shifts])

    def sort_copies(points: Array, backend: Backend) -> Array:
        index = LayerIndex(north, edges, backend)
        slices = index.split_by_slice(index.find_layers(points, box_copies))
        return backend.xp.concatenate(list(slices.values()))

    def sort_serially() -> HostArray:
        shifted = (points[:, None] + shifts).reshape(-1, 3).astype(np.float32).astype(np.float64)
        copies = (shifted @ rotation.T).astype(np.float32).astype(np.float64)
        slices = np.digitize(np.linalg.norm(copies, axis=1), edges) * (copies[:, 2] >= 0)
        slices *= np.digitize(np.linalg.norm(shifted, axis=1), zone[:2]) == 1
        return np.concatenate([np.flatnonzero(slices == index) for index in range(1, len(edges))])

    yield KernelCase("Lightcone slices of 8 copies", (points,), sort_copies, sort_serially)


def _build_matching_cases(points: HostArray, box_size: float, rng: Generator) -> _Cases:
    values, ids = rng.lognormal(size=len(points)).astype(points.dtype), np.arange(len(points))

    def match_targets(values: Array, targets: Array, backend: Backend) -> Array:
        return match_density(targets, values, backend=backend)

    for fraction in 0.02, 0.9:
        targets = rng.choice(values, int(fraction * len(values)))
        exact = partial(brute_force.match_values, targets, values, ids)
        yield KernelCase(f"Matching {fraction:.0%}", (values, targets), match_targets, exact)

    classes, galaxy_count = np.minimum(4 * values, 29).round().astype(np.float32), len(points) // 5
    table = rng.random((4, 30)), np.arange(5.0), np.arange(31) - 0.5
    stream = create_tie_stream(0)

    def place_by_class(classes: Array, ids: Array, backend: Backend) -> Array:
        targets = draw_galaxies(*table, galaxy_count, 0, backend).key
        return place_galaxies(targets, classes, compute_tie_hashes(stream, ids, backend), backend)

    def place_serially() -> HostArray:
        targets = draw_galaxies(*table, galaxy_count, 0, CPU_BACKEND).key
        return brute_force.match_values(targets, classes, stream.draw_bits(ids))

    yield KernelCase("Drawing and placing by class", (classes, ids), place_by_class, place_serially)


def _build_halo_cases(points: HostArray, box_size: float, rng: Generator) -> _Cases:
    spacing = box_size / len(points) ** (1 / 3)
    centres = rng.choice(points, len(points) // 2000 + 9)
    radii = spacing * np.geomspace(1, 4, len(centres))

    def find_hosts(points: Array, backend: Backend) -> Array:
        result = SphereIndex(centres, radii, box_size, backend).find_deepest(points)
        return backend.xp.stack([column.astype(np.float64) for column in result])

    exact = partial(brute_force.find_deepest_spheres, points, centres, radii, box_size)
    yield KernelCase("Nearest host", (points,), find_hosts, exact, 1e-6)

    velocity, edges = rng.normal(1, 1, points.shape).astype("f4"), np.array([0.1, 0.5])
    potentials = rng.uniform(1, 2, (len(centres), 6)) * [1, 1, 1, *spacing**2 * np.r_[9, 1, 3]]

    def count_in_shells(velocity: Array, points: Array, backend: Backend) -> Array:
        lists = SphereIndex(centres, radii, box_size, backend, 2 * spacing).lists
        arrays = points, velocity, backend.asarray(potentials), backend.asarray(edges)
        return backend.load_kernels("spheres").count_in_shells(*arrays, lists)

    spheres = centres, radii, potentials, edges
    exact = partial(brute_force.count_in_shells, points, velocity, *spheres, box_size)
    yield KernelCase("Counts in shells", (velocity, points), count_in_shells, exact)

    link = partial(friends_of_friends, linking_length=0.2 * spacing, box_size=box_size)
    exact = partial(brute_force.link_points, points, 0.2 * spacing, box_size)
    yield KernelCase("Friends-of-friends", (points,), link, exact)

    cubes = (points // (box_size / 4 if len(points) < 2000 else 3 * spacing)).astype(np.int64)
    members = np.unique(cubes @ [1 << 20, 1 << 10, 1], return_inverse=True)[1], velocity, points

    def compute_moments(labels: Array, velocity: Array, points: Array, backend: Backend) -> Array:
        kernels = backend.load_kernels("group_moments")
        sizes = kernels.count_members(labels)
        return kernels.compute_moments(points, velocity, labels, sizes, box_size, spacing, 1.0)[0]

    exact = partial(brute_force.compute_group_moments, *members, spacing, 1.0)
    yield KernelCase(
        "Moments of groups", members, compute_moments, exact, 1e-9, relative_to_max=True
    )

    sample = points[:: 32 if len(points) > 4000 else 1]
    size = max(round(len(sample) ** (1 / 3) / 2), 4)
    halos = np.column_stack([sample, rng.uniform(1, 3, (len(sample), 2)) * [1, spacing / 4]])
    halos, radius = halos.astype(np.float32), box_size / size
    index = np.minimum(halos[:, :3].astype(np.float64) // radius, size - 1).astype(int)
    cell = np.ravel_multi_index(tuple(index.T), (size,) * 3)
    halos, cell = halos[np.argsort(cell)], np.sort(cell)

    def sum_neighbors(starts: Array, cell: Array, halos: Array, backend: Backend) -> Array:
        grid = CellGrid(halos, cell, starts, size, size, float(box_size), radius)
        return backend.load_kernels("crowding").compute_neighbor_sums(grid)

    inputs = np.searchsorted(cell, np.arange(size**3 + 1)), cell, halos
    exact = partial(brute_force.compute_neighbor_sums, halos, radius, box_size)
    yield KernelCase("Crowding of halos", inputs, sum_neighbors, exact, 1e-6, relative_to_max=True)


def _build_pair_cases(points: HostArray, box_size: float, rng: Generator) -> _Cases:
    sample = np.ascontiguousarray(points[:: max(4 if len(points) > 4000 else 1, len(points) >> 19)])
    edges, weights = box_size * np.geomspace(1 / 1000, 1 / 16, 15), rng.uniform(1, 2, len(sample))
    count = partial(pair_counts, r_edges=edges, box_size=box_size)
    exact = partial(brute_force.count_pairs, sample, edges=edges, box_size=box_size)
    axis: dict[str, Any] = {"pi_max": box_size / 8}
    yield KernelCase(
        "Pairs by r_p", (sample,), partial(count, **axis), partial(exact, None, **axis)
    )

    def count_weighted(weights: Array, sample: Array, backend: Backend) -> Array:
        return count(sample, weights=weights, mu_bins=20, backend=backend)

    expected = partial(exact, weights, mu_bins=20)
    yield KernelCase(
        "Weighted pairs by s and mu", (weights, sample), count_weighted, expected, 1e-9, 1e-9
    )
    for fields in build_angular_cases(points, box_size, rng):
        yield KernelCase(*fields)


def _build_mesh_cases(points: HostArray, box_size: float, rng: Generator) -> _Cases:
    size = 2 ** max(round(np.log2(len(points)) / 3), 4)

    def paint_points(points: Array, order: int, backend: Backend) -> Array:
        kernels = backend.load_kernels("painting")
        return kernels.paint_mesh(points, None, float(box_size), size, order, 0.0)

    for order, window in enumerate(["CIC", "TSC", "PCS"], 2):
        exact = partial(brute_force.paint_mesh, points, box_size, size, order)
        run = partial(paint_points, order=order)
        yield KernelCase(
            f"Painting, {window}", (points,), run, exact, 1e-5, 1e-4, relative_to_max=True
        )

    def measure_power(points: Array, backend: Backend) -> Array:
        result = power_spectrum(points, box_size=box_size, mesh=size, backend=backend)
        return result.p0[:1] + result.shot_noise

    exact = partial(brute_force.measure_lowest_power, points, box_size)
    yield KernelCase("Power spectrum", (points,), measure_power, exact, 1e-3, 1e-4)


def _build_table_cases(points: HostArray, box_size: float, rng: Generator) -> _Cases:
    for fields in build_photometry_cases(points, box_size, rng):
        yield KernelCase(*fields)
    for fields in build_gravity_cases(points, box_size, default_rng(0)):
        yield KernelCase(*fields, relative_to_max=True)
    yield KernelCase(*build_field_case(points, box_size))
    yield KernelCase(*build_ring_case(points, box_size))
    yield KernelCase(*build_ray_case(points, box_size))
    row_count, table = len(points), rng.random((100, TEMPLATE_COUNT, BANDS_PER_TABLE), np.float32)
    positions, weights = (
        98 * rng.random(row_count, np.float32),
        rng.random((row_count, TEMPLATE_COUNT), np.float32),
    )

    def compute_fluxes(table: Array, positions: Array, weights: Array, backend: Backend) -> Array:
        result = backend.xp.empty((BANDS_PER_TABLE, row_count), np.float32)
        backend.load_kernels("fluxes").interpolate_fluxes(table, positions, weights, result)
        return result

    inputs = table, positions, weights
    yield KernelCase(
        "Fluxes",
        inputs,
        compute_fluxes,
        partial(brute_force.interpolate_fluxes, *inputs),
        1e-5,
        1e-5,
    )

    tree_count, node_count, width = 48, 1001, 8  # the last level of each tree is incomplete
    left = 2 * np.arange(node_count) + 1
    forest = Forest(
        width,
        sizes=np.full(tree_count, node_count),
        feature=rng.integers(width, size=tree_count * node_count),
        threshold=rng.random(tree_count * node_count, np.float32),
        child=np.tile(np.where(left < node_count, left, 0), tree_count),
        value=rng.random((tree_count * node_count, 2)),
    )
    features = rng.random((row_count, width), np.float32)

    def predict_means(features: Array, backend: Backend) -> Array:
        return forest.create_predictor(backend)(to_host(features))

    exact = partial(brute_force.predict_means, features, forest)
    yield KernelCase("Forests", (features,), predict_means, exact, 1e-12)
