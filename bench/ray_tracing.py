"""Compare ray tracing on the sphere with pyccl's spectra, and with Dorian's maps, time and memory.

Run ``python -m bench.ray_tracing``. Both ray tracers get the threads of NUMBA_NUM_THREADS.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from addgals_gpu.backend import CPU_BACKEND, HostArray
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.lensing.plane import CONVERGENCE_PER_MASS, Plane
from addgals_gpu.lensing.ray_grid import RayGrid
from addgals_gpu.lensing.sphere import SphereGeometry
from addgals_gpu.lensing.tracing import RayTracer
from addgals_gpu.sky.coordinates import compute_unit_vectors
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.sky.footprints import FULL_SKY
from bench.tools import select_size, start_table
from cpu_fallback.threads import get_thread_count

COSMOLOGY = Cosmology(Om0=0.3, h=0.7)
TRUSTED_FREQUENCY = 0.7  # multipole times spacing

_DEPTH = 1600.0  # Mpc/h
_GADGET_MASS_UNIT = 1e10  # Msun/h
_SOURCE_CHUNK_SIZE = 1 << 19


def _iter_shells(count: int) -> Iterator[tuple[float, float, float, float, float]]:
    """Yield each shell's middle, near and far distances, its redshift and its mean convergence."""
    width = _DEPTH / count
    for distance in (np.arange(count) + 0.5) * width:
        redshift = float(get_distance_table(COSMOLOGY).compute_redshift(distance))
        mean = CONVERGENCE_PER_MASS * COSMOLOGY.mean_density * (1 + redshift) * distance * width
        yield distance, distance - width / 2, distance + width / 2, redshift, mean


def _list_multipoles(lmax: int) -> HostArray:
    """Return the multipole of each coefficient, in healpy's order."""
    return np.concatenate([np.arange(order, lmax + 1) for order in range(lmax + 1)])


def _draw_orthogonal_fields(count: int, lmax: int) -> HostArray:
    """Draw `count` fields whose spectra are 1 and cross-spectra 0, without sample variance.

    Multipoles with fewer than `count` modes are 0.
    """
    rng, multipoles = np.random.default_rng(0), _list_multipoles(lmax)
    fields = np.zeros((count, len(multipoles)), np.complex64)
    for ell in range(count // 2, lmax + 1):
        modes = np.linalg.qr(rng.normal(size=(2 * ell + 1, count)))[0].T * math.sqrt(2 * ell + 1)
        orders = np.arange(1, ell + 1)
        fields[:, ell] = modes[:, 0]
        pairs = (modes[:, 1::2] + 1j * modes[:, 2::2]) / math.sqrt(2)
        fields[:, orders * (2 * lmax + 1 - orders) // 2 + ell] = pairs
    return fields


def compare_with_pyccl(ring_count: int, shell_count: int, born: bool = False) -> dict[str, Any]:
    """Return the spectra of traced Gaussian shells over pyccl's, and the B modes over the E modes.

    Each is an array over the trusted multipoles. The sources have a Gaussian distribution of
    distances, and an alignment amplitude of 1.
    """
    import healpy
    import pyccl
    from ducc0 import misc, sht

    h, sphere = COSMOLOGY.h, SphereGeometry(FULL_SKY, math.pi / ring_count, CPU_BACKEND)
    theory = pyccl.Cosmology(
        Omega_c=COSMOLOGY.Om0 - 0.05,
        Omega_b=0.05,
        h=h,
        sigma8=0.8,
        n_s=0.96,
        transfer_function="eisenstein_hu",
        matter_power_spectrum="linear",
    )
    lmax, multipoles = sphere.max_multipole, _list_multipoles(sphere.max_multipole)
    tracer = RayTracer(RayGrid.enclose(FULL_SKY, sphere.spacing), COSMOLOGY, CPU_BACKEND, born=born)
    dec = 90 - np.degrees(misc.GL_thetas(row_count := lmax * 2 // 3))
    ra = np.linspace(0, 360, 2 * row_count, endpoint=False)
    directions = compute_unit_vectors(np.tile(ra, row_count), np.repeat(dec, len(ra)))

    def compute_source_density(distance: Any) -> Any:
        return np.exp(-0.5 * ((distance / _DEPTH - 0.6) / 0.12) ** 2) / (0.12 * math.tau**0.5)

    names = "kappa", "gamma1", "gamma2", "gamma1_ia", "gamma2_ia"
    maps: HostArray = np.zeros((len(names), len(directions)))
    fields = _draw_orthogonal_fields(shell_count, lmax)
    for field, (distance, near, far, z, mean) in zip(
        fields, _iter_shells(shell_count), strict=True
    ):
        wavenumbers = (np.arange(lmax + 1) + 0.5) / distance
        power = h**3 * theory.linear_matter_power(h * wavenumbers, 1 / (1 + z))
        field *= mean * np.sqrt(power / (distance**2 * (far - near)))[multipoles]
        plane = Plane(distance, near, far, mean, sphere.solve_harmonics(field))
        columns = tracer.lens_sources(distance * directions, plane, alignment_amplitude=1)
        weight = compute_source_density(distance) / shell_count
        maps += weight * np.array([columns[name] for name in names], np.float64)
        tracer.advance(plane)
    # healpy's (Q, U) has the axes east and north, and the opposite sign of γ2.
    maps = np.reshape(maps, (5, row_count, -1)) * np.array([1, 1, -1, 1, -1])[:, None, None]
    ells = np.arange(shell_count // 2, int(TRUSTED_FREQUENCY / sphere.spacing) + 1)
    options = {"lmax": int(ells[-1]), "geometry": "GL"}
    (kappa,) = sht.analysis_2d(map=maps[:1], spin=0, **options)
    shear, curl = sht.analysis_2d(map=maps[1:3], spin=2, **options)
    intrinsic, _ = sht.analysis_2d(map=maps[3:], spin=2, **options)

    redshifts = np.linspace(0, get_distance_table(COSMOLOGY).compute_redshift(_DEPTH), 500)
    density = compute_source_density(get_distance_table(COSMOLOGY).compute_distance(redshifts))
    dndz = redshifts, density / COSMOLOGY.hubble_rate(redshifts)
    lensing = pyccl.WeakLensingTracer(theory, dndz=dndz)
    alignment = pyccl.WeakLensingTracer(
        theory, dndz=dndz, has_shear=False, ia_bias=(redshifts, 0 * redshifts + 1)
    )
    spin_factor = (ells + 2) * (ells - 1) / (ells * (ells + 1))

    def compute_ratio(first: HostArray, second: HostArray, *tracers: Any) -> HostArray:
        return healpy.alm2cl(first, second)[ells] / pyccl.angular_cl(theory, *tracers, ells)

    return {
        "multipole": ells,
        "convergence": compute_ratio(kappa, kappa, lensing, lensing) * spin_factor,
        "shear": compute_ratio(shear, shear, lensing, lensing),
        "intrinsic": compute_ratio(intrinsic, intrinsic, alignment, alignment),
        "shear × intrinsic": compute_ratio(shear, intrinsic, lensing, alignment),
        "B / E": healpy.alm2cl(curl)[ells] / healpy.alm2cl(shear)[ells],
    }


def _create_sphere(nside: int) -> SphereGeometry:
    """Return the geometry whose spacing is the size of a HEALPix pixel."""
    return SphereGeometry(FULL_SKY, math.sqrt(math.pi / 3) / nside, CPU_BACKEND)


def _get_shell_path(directory: Path, index: int) -> Path:
    return directory / f"mapsdir_{index:03d}" / f"maps_{index:03d}.0.hdf5"


def write_shells(directory: Path, nside: int, shell_count: int) -> None:
    """Write Gaussian shells as Gadget-4 mass maps, with power up to a multipole of 1.5 `nside`."""
    from ducc0 import healpix, sht

    rng, lmax = np.random.default_rng(0), 3 * nside // 2
    multipoles, rings = _list_multipoles(lmax), healpix.Healpix_Base(nside, "RING").sht_info()
    for index, (distance, near, far, z, mean) in enumerate(_iter_shells(shell_count)):
        power = 2e4 / (1 + multipoles / (0.05 * distance)) ** 1.6 / (distance**2 * (far - near))
        modes = rng.normal(size=(len(power), 2)) @ [1, 1j] * np.sqrt(power / 2)
        (contrast,) = sht.synthesis(alm=modes[None], lmax=lmax, spin=0, nthreads=0, **rings)
        mean_mass = mean * distance / (CONVERGENCE_PER_MASS * (1 + z) * _GADGET_MASS_UNIT)
        (path := _get_shell_path(directory, shell_count - 1 - index)).parent.mkdir()
        with h5py.File(path, "w") as file:
            file["Maps/Mass"] = mean_mass * (1 + contrast) * 4 * math.pi / len(contrast)
            header: dict[str, float] = {"NpixTotal": len(contrast), "NumFiles": 1, "Nside": nside}
            header |= {"ComDistStart": far, "ComDistEnd": near, "Redshift": z}
            header |= {"AscaleStart": 1 / (1 + z), "AscaleEnd": 1 / (1 + z)}
            file.create_group("Header").attrs.update(header)
            parameters = {"Omega0": COSMOLOGY.Om0, "OmegaLambda": COSMOLOGY.Ode0, "BoxSize": 1}
            file.create_group("Parameters").attrs.update(parameters)


def _read_usage(start: float) -> tuple[float, float]:
    """Return the seconds since `start`, and the peak memory of this process in MB. Linux only."""
    status = Path("/proc/self/status").read_text("ascii")
    return time.perf_counter() - start, int(status.partition("VmHWM:")[2].split()[0]) / 1000


def run_dorian(directory: Path, nside: int, interpolation: str) -> tuple[float, float, HostArray]:
    """Return Dorian's seconds, its peak memory, and its κ, γ1 and γ2 on TreeCorr's axes."""
    from dorian.raytracing import raytrace

    redshift = float(get_distance_table(COSMOLOGY).compute_redshift(_DEPTH))
    options = {"lmax": _create_sphere(nside).max_multipole, "nthreads": get_thread_count()}
    start = time.perf_counter()
    with contextlib.redirect_stdout(None), np.errstate(divide="ignore", invalid="ignore"):
        raytrace(str(directory), redshift, interpolation, f"{directory}/", **options)
    usage = _read_usage(start)
    with h5py.File(next(directory.glob(f"raytracing_*_{interpolation}.hdf5"))) as file:
        (xx, xy), (yx, yy) = file["Distortion_matrix/Raytraced"]
    return *usage, np.array([2 - xx - yy, yy - xx, xy + yx], np.float32) / 2


def run_tracer(directory: Path, nside: int, shell_count: int) -> tuple[float, float, HostArray]:
    """Return the same for this package, which also searches for the image of a source per pixel."""
    from ducc0 import healpix, sht

    pixels, sphere = healpix.Healpix_Base(nside, "RING"), _create_sphere(nside)
    start = time.perf_counter()
    tracer = RayTracer(RayGrid.enclose(FULL_SKY, sphere.spacing), COSMOLOGY, CPU_BACKEND)
    options = {"lmax": sphere.max_multipole, "spin": 0, "nthreads": get_thread_count()}
    for index, (distance, near, far, z, mean) in enumerate(_iter_shells(shell_count)):
        with h5py.File(_get_shell_path(directory, shell_count - 1 - index)) as file:
            mass = file["Maps/Mass"].astype(np.float32)[:]
        mass -= mass.mean(dtype=np.float64)
        mass *= CONVERGENCE_PER_MASS * _GADGET_MASS_UNIT * (1 + z) / distance
        (modes,) = sht.adjoint_synthesis(map=mass[None], **options, **pixels.sht_info())
        tracer.advance(Plane(distance, near, far, mean, sphere.solve_harmonics(modes)))
    chunks = np.array_split(np.arange(pixels.npix()), pixels.npix() // _SOURCE_CHUNK_SIZE + 1)
    images = [tracer.lens_sources(_DEPTH * pixels.pix2vec(chunk), None) for chunk in chunks]
    usage, results = _read_usage(start), []
    # Dorian's values are in the observed directions, so move each source to make that its image.
    for chunk, columns in zip(chunks, images, strict=True):
        sources = 2 * pixels.pix2vec(chunk) - compute_unit_vectors(columns["ra"], columns["dec"])
        columns = tracer.lens_sources(_DEPTH * sources, None)
        results.append([columns[name] for name in ("kappa", "gamma1", "gamma2")])
    return *usage, np.concatenate(results, axis=1)


def _call_isolated[Result](function: Callable[..., Result], *args: Any) -> Result:
    """Call `function` in a new process, which has its own peak memory. A tiny run skips that."""
    if select_size(False, tiny=True):
        return function(*args)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    """Print the tables."""
    parser = argparse.ArgumentParser("python -m bench.ray_tracing", description=__doc__)
    parser.add_argument("--nside", type=int, default=select_size(512, tiny=16))
    parser.add_argument("--shells", type=int, default=select_size(6, tiny=2))
    parser.add_argument("--interpolation", choices=["ngp", "bilinear", "nufft"], default="ngp")
    parser.add_argument("--rings", type=int, default=select_size(512, tiny=32), help="for pyccl")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(get_thread_count())  # healpy's threads

    ratios = compare_with_pyccl(arguments.rings, select_size(64, tiny=4))
    ells = ratios.pop("multipole")
    title = f"Spectra of Gaussian shells over pyccl's, for ℓ from {ells[0]} to {ells[-1]}"
    add_row = start_table(title, ["spectrum", "smallest ratio", "largest ratio"])
    for name, values in ratios.items():
        add_row(name, f"{values.min():.4g}", f"{values.max():.4g}")

    nside, shell_count = arguments.nside, arguments.shells
    with tempfile.TemporaryDirectory() as name:
        write_shells(directory := Path(name), nside, shell_count)
        *usage, maps = _call_isolated(run_tracer, directory, nside, shell_count)
        *peer_usage, peer = _call_isolated(run_dorian, directory, nside, arguments.interpolation)
    title = f"{shell_count} shells of nside {nside}, on {get_thread_count()} threads"
    add_row = start_table(title, ["measurement", "this package", "Dorian", "comparison"])
    for name, value, other in zip(["seconds", "peak memory, MB"], usage, peer_usage, strict=True):
        add_row(name, f"{value:.4g}", f"{other:.4g}", f"ratio {other / value:.2f}")
    for name, values, others in zip(["rms κ", "rms γ1", "rms γ2"], maps, peer, strict=True):
        correlation = f"correlation {np.corrcoef(values, others)[0, 1]:.4f}"
        add_row(name, float(values.std()), float(others.std()), correlation)


if __name__ == "__main__":
    main()
