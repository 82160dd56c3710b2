"""Measure the lens planes of a simulation: the smallest trusted angle, and the footprint's edge."""

import itertools
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import addgals_gpu as ag
from addgals_gpu.backend import CPU_BACKEND, HostArray
from addgals_gpu.demo.files import write_snapshot
from addgals_gpu.demo.particle_mesh import simulate_particles
from addgals_gpu.lensing.plan import PlanePlan, plan_planes
from addgals_gpu.lensing.plane import CONVERGENCE_PER_MASS
from addgals_gpu.lensing.ray_grid import RayGrid
from addgals_gpu.lensing.shells import iter_planes
from addgals_gpu.lensing.tracing import RayTracer
from addgals_gpu.pipeline.lightcone import LightconeSpec, SnapshotSet
from addgals_gpu.sky.coordinates import compute_angles, compute_radii, compute_unit_vectors
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.sky.regions import LightconeReader
from addgals_gpu.tiling.memory_store import MemoryStore
from bench.tools import select_size, start_table, subsample_particles

_SIMULATIONS = {
    "64³": ("low/snapdir_003", "low/rockstar/hosts_3.list.gz"),
    "128³": ("high/positions_z0.00.hdf5", "high/hlist_1.00000.list.gz"),
}
_ANNULUS_EDGES = np.array([3, 4, 6, 12, 16, 22])  # in nodes
_SOURCES_PER_ANNULUS, _MAX_HALO_COUNT = 610, 150
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


def lens_positions(plan: PlanePlan, position: HostArray) -> dict[str, HostArray]:
    """Return the engine's columns for the sources at `position`."""
    rays = RayGrid.enclose(plan.region.footprint, plan.grid.spacing)
    tracer = RayTracer(rays, plan.sources[0].reader.cosmology, plan.backend)
    distance, columns = compute_radii(position), dict[str, HostArray]()
    for plane in iter_planes(plan, MemoryStore()):
        rows = np.flatnonzero((distance >= plane.near) & (distance < plane.far))
        for name, values in tracer.lens_sources(position[rows], plane).items():
            columns.setdefault(name, np.empty(len(position)))[rows] = values
        tracer.advance(plane)
    return columns


def draw_annuli(centers: HostArray, edges: HostArray) -> tuple[HostArray, HostArray]:
    """Return directions that evenly fill the annuli between `edges` around each of `centers`.

    The second result is the tangential shear of a unit γ1 + i γ2 there, as a complex factor.
    Both have the axes (centre, annulus, source).
    """
    steps = np.arange(_SOURCES_PER_ANNULUS)
    areas = edges[:-1, None] ** 2 + np.diff(edges**2)[:, None] * (steps + 0.5) / len(steps)
    radius, azimuth = np.sqrt(areas)[..., None], _GOLDEN_ANGLE * steps[:, None]
    ra, dec = compute_angles(centers)
    center, east, north = (
        compute_unit_vectors(*angles)[:, None, None]
        for angles in ((ra, dec), (ra + 90, 0 * dec), (ra, dec + 90))
    )
    directions = np.cos(radius) * center
    directions += np.sin(radius) * (np.cos(azimuth) * east + np.sin(azimuth) * north)
    ra, dec = compute_angles(directions.reshape(-1, 3))
    x, y = (
        (center * compute_unit_vectors(*angles).reshape(directions.shape)).sum(axis=-1)
        for angles in ((ra - 90, 0 * dec), (ra, dec + 90))  # west and north
    )
    return directions, -((x - 1j * y) ** 2) / (x * x + y * y)


def project_particles(reader: LightconeReader, sources: HostArray, edges: HostArray) -> HostArray:
    """Return the mean tangential shear in the annuli `edges` around each position of `sources`.

    It is the mean convergence inside each circle minus that on it, from the particles themselves.
    """
    from scipy.spatial import KDTree

    shear, source_distances = np.zeros((len(sources), len(edges) - 1)), compute_radii(sources)
    table = get_distance_table(reader.cosmology)
    for chunk in reader.chunks(velocities=False):
        distance = compute_radii(chunk.position)
        tree = KDTree(chunk.position / distance[:, None], balanced_tree=False)
        for row, (source, source_distance) in enumerate(
            zip(sources, source_distances, strict=True)
        ):
            rows = np.array(tree.query_ball_point(source / source_distance, edges[-1]), int)
            angle, chi = compute_radii(tree.data[rows] - source / source_distance), distance[rows]
            weights = (1 + table.compute_redshift(chi)) * np.maximum(
                1 / chi - 1 / source_distance, 0
            )
            inner, outer = edges[:-1, None], edges[1:, None]
            kernel = 2 * np.log(outer / np.clip(angle, inner, outer))
            shear[row] += (kernel - ((angle >= inner) & (angle < outer))) @ weights
    return shear * CONVERGENCE_PER_MASS * reader.particle_mass / (math.pi * np.diff(edges**2))


def _compare_halos(
    data: Path, directory: Path, name: str, footprint: str, z_max: float, add_row: Any
) -> None:
    """Add the rows of the simulation `name`, for several selections of halos and sources."""
    snapshot, halo_list = (data / "nbody" / path for path in _SIMULATIONS[name])
    reader = ag.build_lightcone(
        snapshot, directory / "cone.h5", halos=halo_list, z_max=z_max, footprint=footprint,
        buffer=select_size(10, tiny=5), overwrite=True,
    )  # fmt: skip
    region = reader.region
    plan = plan_planes(
        [reader], [region], backend=CPU_BACKEND, resolution=select_size(None, tiny=20)
    )
    edges, width = _ANNULUS_EDGES * plan.grid.spacing, plan.to_attrs()["shell_width"]
    halos = ag.open_halo_lightcone(directory / "cone.h5", reader).read(select_size(1e13, tiny=0))
    distance = compute_radii(halos.position)
    is_selected = halos.is_host & (distance < region.far - width)
    is_selected &= region.footprint.compute_edge_angle(halos.position) > edges[-1]
    rows = np.flatnonzero(is_selected)
    rows = rows[np.argsort(-halos.mass[rows], kind="stable")[:_MAX_HALO_COUNT]]
    centers, distance = halos.position[rows], distance[rows]
    all_halos, far = np.ones(len(centers), bool), np.full(len(centers), 0.999 * region.far)
    straddles = np.abs(distance[:, None] - plan.edges).min(axis=1) < select_size(1.5, tiny=width)
    samples = {
        "all halos": (all_halos, far),
        "the nearest fifth": (distance <= np.quantile(distance, 0.2), far),
        "across two shells": (straddles, far),
        "sources one shell behind": (all_halos, distance + width),
        "sources half a shell behind": (all_halos, distance + width / 2),
    }
    rows = np.concatenate([np.flatnonzero(mask) for mask, _ in samples.values()])
    depths = np.concatenate([depth[mask] for mask, depth in samples.values()])
    directions, factors = draw_annuli(centers[rows], edges)
    columns = lens_positions(plan, (depths[:, None, None, None] * directions).reshape(-1, 3))
    shear = (columns["gamma1"] + 1j * columns["gamma2"]).reshape(factors.shape)
    actual = (factors * shear).real.mean(axis=2)
    expected = project_particles(reader, centers[rows] * (depths / distance[rows])[:, None], edges)
    stops = np.cumsum([0, *(mask.sum() for mask, _ in samples.values())])
    for sample, (start, stop) in zip(samples, itertools.pairwise(stops), strict=True):
        ratios = actual[start:stop].sum(axis=0) / expected[start:stop].sum(axis=0)
        title = f"{name}, {plan.geometry_name}, {plan.resolution:.3g}′"
        add_row(title, sample, stop - start, *(f"{ratio:.3f}" for ratio in ratios))


def benchmark_lensing_angle(data: Path) -> None:
    """Compare the tangential shear around halos with that of their projected particles."""
    annuli = [f"{inner}–{outer}" for inner, outer in itertools.pairwise(_ANNULUS_EDGES)]
    title = "Tangential shear over that of the particles, by separation in nodes"
    add_row = start_table(title, ["planes", "sample", "halos", *annuli])
    cases = [
        ("64³", "ra=340:20,dec=55:75", 0.12),
        ("128³", "ra=0:12,dec=-6:6", 0.1),
        ("64³", "full", 0.035),
    ]
    with tempfile.TemporaryDirectory() as directory:
        for case in select_size(cases, tiny=[("64³", "ra=0:40,dec=0:40", 0.015)]):
            _compare_halos(data, Path(directory), *case, add_row)


def _measure_edge_errors(snapshot: Path, name: str, add_row: Any) -> None:
    """Add a row for each buffer, with the errors against the widest one."""
    footprint, z_max = "ra=20:24,dec=40:43", select_size(0.7, tiny=0.02)
    view, _ = SnapshotSet.from_spec(
        LightconeSpec([snapshot], []), footprint, (0, z_max)
    ).create_view()
    region, rng = view.region, np.random.default_rng(0)
    directions = compute_unit_vectors(*rng.uniform((20, 40), (24, 43), (10_000, 2)).T)
    depth = np.degrees(region.footprint.compute_edge_angle(directions))
    plan = plan_planes([view], [region], backend=CPU_BACKEND, resolution=select_size(2, tiny=6))

    def compute_shear(buffer: float) -> HostArray:
        source = plan.sources[0]._replace(coverage=replace(region, buffer=buffer))
        planes = iter_planes(replace(plan, sources=(source,)), MemoryStore())
        # Traced rays would also differ by their deflections, which only move the pattern.
        return np.sum(
            [(1 - p.distance / region.far) * p.potential.sample(directions)[:, 3:] for p in planes],
            axis=0,
        )

    *buffers, widest = select_size((0, 20, 50, 100, 250), tiny=(0, 20))
    reference = compute_shear(widest)
    for buffer in buffers:
        error = compute_shear(buffer) - reference
        samples = reference, error[depth < 0.1], error[depth > 1], error - error.mean(axis=0)
        add_row(name, buffer, *(f"{np.sqrt(np.mean(values**2)):.5f}" for values in samples))


def benchmark_lensing_edge(data: Path) -> None:
    """Measure the error of the shear that the matter beyond a buffer would remove."""
    headings = ["shear", "error within 0.1° of the edge", "error 1° inside", "error about its mean"]
    add_row = start_table("The rms shear of 3° × 3°", ["simulation", "buffer, Mpc/h", *headings])
    small_box = subsample_particles(ag.read_particles(data / "nbody/low/snapdir_002"), 24**3)
    large_box = simulate_particles(
        particles_per_axis=select_size(96, tiny=16),
        box_size=select_size(600.0, tiny=100.0),
        step_count=5,
    )
    with tempfile.TemporaryDirectory() as directory:
        for particles in small_box, large_box:
            write_snapshot(particles, path := Path(directory, f"{particles.box_size:g}.hdf5"))
            _measure_edge_errors(path, f"{particles.box_size:g} Mpc/h", add_row)
