"""Run lensed surveys with default options, and judge their exports with TreeCorr and pyccl."""

import itertools
import logging
import math
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from astropy.table import Table, vstack

import addgals_gpu as ag
from addgals_gpu.backend import HostArray
from addgals_gpu.cli.commands import app
from addgals_gpu.sky.coordinates import compute_angles, compute_radii, compute_unit_vectors
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.sky.regions import LightconeReader
from bench.lens_planes import project_particles
from bench.pyccl_theory import PycclTheory
from bench.tools import select_size, start_table

_BIN_EDGES = 1.5 ** np.arange(4)  # in units of the smallest trusted angle
_HALO_COUNT, _LENS_PARTICLE_COUNT = 120, 50_000
_LENS_RANGE, _SOURCE_START = (0.15, 0.55), 0.65  # in fractions of the survey's depth


class _Survey(NamedTuple):
    name: str
    footprint: str
    z_max: float
    i_limit: float


def _run_survey(
    data: Path, directory: Path, survey: _Survey, seed: int
) -> tuple[Table, dict[str, Any], LightconeReader]:
    """Return the exported galaxies, the attribute ``lensing``, and the lightcone's particles."""
    indices = select_size(range(4), tiny=[3])
    snapshots = [str(data / f"nbody/low/snapdir_00{index}") for index in indices]
    halos = [str(data / f"nbody/low/rockstar/hosts_{index}.list.gz") for index in indices]
    config = {
        "output": "survey",
        "simulations": [{"z_max": survey.z_max, "build": {"snapshots": snapshots, "halos": halos}}],
        "galaxies": {"seed": seed},
        "sky": {"footprint": survey.footprint},
        "observe": {
            "surveys": "des-dr2",
            "limits": {"i": survey.i_limit},
            "incomplete": select_size(False, tiny=True),
        },
        "shapes": True,
        "lensing": select_size(True, tiny={"resolution": 4, "shell_width": 60}),
        "photo_z": select_size(True, tiny=False),
    }
    (path := directory / "survey.yaml").write_text(yaml.safe_dump(config))
    ag.run(path)
    app(["export", str(directory / "survey"), "-o", str(directory / "out")], standalone_mode=False)
    files = sorted(directory.glob("out/galaxies.*.fits"))
    tables = [Table.read(file, unit_parse_strict="silent") for file in files]
    galaxies = vstack(tables, metadata_conflicts="silent")
    particles = ag.build_lightcone(
        snapshots, directory / "cone.h5", halos=halos, z_max=survey.z_max,
        footprint=survey.footprint, buffer=2, seed=seed,
    )  # fmt: skip
    return galaxies, ag.read_catalog(directory / "survey").attrs["lensing"], particles


def _create_catalog(ra: HostArray, dec: HostArray, **columns: HostArray) -> Any:
    import treecorr

    return treecorr.Catalog(ra=ra, dec=dec, ra_units="deg", dec_units="deg", **columns)


def _correlate(kind: str, edges: HostArray, *catalogs: Any) -> Any:
    """Return TreeCorr's correlation ``"NG"`` or ``"GG"`` between logarithmic `edges` in degrees."""
    import treecorr

    correlation = getattr(treecorr, f"{kind}Correlation")(
        min_sep=edges[0], max_sep=edges[-1], nbins=len(edges) - 1, sep_units="deg", bin_slop=0.1
    )
    correlation.process(*catalogs)
    return correlation


def _compute_area_weights(sources: Table) -> HostArray:
    """Return the inverse of the local density, so that `sources` sample the sky evenly."""
    from scipy.spatial import KDTree

    directions = compute_unit_vectors(sources["RA"], sources["DEC"])
    return KDTree(directions).query(directions, [8])[0][:, 0] ** 2


def _compare_halos(
    galaxies: Table, sources: Table, particles: LightconeReader, edges: HostArray
) -> dict[str, HostArray]:
    """Return γ_t around each massive halo by (measured or expected, halo, bin)."""
    region, table = particles.region, get_distance_table(particles.cosmology)
    position = np.column_stack([galaxies[name] for name in ("PX", "PY", "PZ")]).astype(float)
    depth = compute_radii(position) / region.far
    is_halo = (galaxies["CENTRAL"] != 0) & (depth > _LENS_RANGE[0]) & (depth < _LENS_RANGE[1])
    is_halo &= region.footprint.compute_edge_angle(position) > math.radians(edges[-1])
    rows = np.flatnonzero(is_halo)
    rows = rows[np.argsort(galaxies["M200"][rows])[-_HALO_COUNT:]]
    weights = _compute_area_weights(sources)
    # The lensing efficiency is linear in the inverse of a source's distance.
    distance = 1 / np.average(1 / table.compute_distance(sources["Z"]), weights=weights)
    points = position[rows] * (distance / compute_radii(position[rows]))[:, None]
    expected = project_particles(particles, points, np.radians(edges))
    shears = {
        "shear": (sources["GAMMA1"], -sources["GAMMA2"]),  # as GCRCatalogs reads them
        "change of ellipticity": np.transpose(sources["EPSILON"] - sources["TE"]),
    }
    halos = [_create_catalog(galaxies["RA"][[row]], galaxies["DEC"][[row]]) for row in rows]
    results = {}
    for name, (g1, g2) in shears.items():
        catalog = _create_catalog(sources["RA"], sources["DEC"], g1=g1, g2=g2, w=weights)
        measured = [_correlate("NG", edges, halo, catalog).xi for halo in halos]
        results[f"halos' {name} / particles"] = np.array([measured, expected])
    return results


def _compare_theory(
    sources: Table, lensing: dict[str, Any], particles: LightconeReader, edges: HostArray
) -> dict[str, HostArray]:
    """Return ξ±, and γ_t around particles, by (measured or expected, one sample, bin)."""
    region = particles.region
    position = np.concatenate([chunk.position for chunk in particles.chunks(velocities=False)])
    depth = compute_radii(position) / region.far
    position = position[(depth > _LENS_RANGE[0]) & (depth < _LENS_RANGE[1])]
    position = position[region.footprint.contains(position)]
    position = np.random.default_rng(0).permutation(position)[:_LENS_PARTICLE_COUNT]
    lens_redshift = get_distance_table(particles.cosmology).compute_redshift(
        compute_radii(position)
    )
    theory = PycclTheory(particles.cosmology, lensing["simulations"][0], lensing["resolution"])
    shear, matter = theory.create_shear(sources["Z"]), theory.create_density(lens_redshift)
    catalog = _create_catalog(
        sources["RA"], sources["DEC"], g1=sources["GAMMA1"], g2=-sources["GAMMA2"]
    )
    xi = _correlate("GG", edges, catalog)
    gamma_t = _correlate("NG", edges, _create_catalog(*compute_angles(position)), catalog).xi
    results = {
        "ξ₊ / pyccl": (xi.xip, theory.correlate(shear, shear, edges, "GG+")),
        "ξ₋ / pyccl": (xi.xim, theory.correlate(shear, shear, edges, "GG-")),
        "particles' γ_t / pyccl": (gamma_t, theory.correlate(matter, shear, edges, "NG")),
    }
    return {name: np.array(pair)[:, None] for name, pair in results.items()}


def measure_survey(data: Path, survey: _Survey, seed: int) -> tuple[float, dict[str, HostArray]]:
    """Return the trusted angle, and each statistic by (measured or expected, sample, bin)."""
    with tempfile.TemporaryDirectory() as directory:
        galaxies, lensing, particles = _run_survey(data, Path(directory), survey, seed)
        table = get_distance_table(particles.cosmology)
        sources = galaxies[
            galaxies["Z"] > table.compute_redshift(_SOURCE_START * particles.region.far)
        ]
        edges = _BIN_EDGES * lensing["min_angle"] / 60
        results = _compare_halos(galaxies, sources, particles, edges)
        return lensing["min_angle"], results | _compare_theory(sources, lensing, particles, edges)


SURVEYS = [
    _Survey("3.5 deg² to z = 1", "ra=359:1,dec=-31:-29", 1.0, 23.5),
    _Survey("310 deg² to z = 0.2", "ra=20:40,dec=-50:-30", 0.2, 20),
]


def benchmark_lensed_survey(data: Path, seed_count: int = 2) -> None:
    """Compare γ_t around halos with their particles, and ξ± and γ_t with pyccl.

    Errors are those of the mean over the halos, or over `seed_count` realisations.
    """
    logging.disable(logging.WARNING)
    bins = [f"{a:.2g}–{b:.2g}" for a, b in itertools.pairwise(_BIN_EDGES)]
    title = "Ratios by separation, in units of the smallest trusted angle"
    add_row = start_table(title, ["survey", "ratio", "samples", *bins])
    for survey in select_size(SURVEYS, tiny=[_Survey("tiny", "ra=0:16,dec=0:16", 0.05, 17)]):
        angles, runs = zip(
            *(measure_survey(data, survey, seed) for seed in range(seed_count)), strict=True
        )
        for name in runs[0]:
            measured, expected = np.concatenate([run[name] for run in runs], axis=1)
            ratio = measured.sum(axis=0) / expected.sum(axis=0)
            scatter = np.std(measured - ratio * expected, axis=0, ddof=1)
            errors = scatter * math.sqrt(len(measured)) / np.abs(expected.sum(axis=0))
            cells = (f"{r:.3f} ± {error:.3f}" for r, error in zip(ratio, errors, strict=True))
            add_row(f"{survey.name}, {angles[0]:.3g}′", name, len(measured), *cells)
    logging.disable(logging.NOTSET)
