"""Statistics in Fourier space of a periodic box: the mesh, P(k) multipoles and the bispectrum."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
import scipy.fft

from addgals_gpu import defaults, progress
from addgals_gpu.arrays import validate_array, validate_integer, validate_number
from addgals_gpu.backend import Array, Backend, HostArray, get_backend, to_host
from addgals_gpu.errors import InputError
from addgals_gpu.stats.binning import validate_edges
from addgals_gpu.stats.jackknife import divide_or_nan
from addgals_gpu.stats.points import WeightedPoints, validate_point_sets

# Each window's order, and its squares summed over aliases as a polynomial in sin²(k H / 2)
# (Jing 2005).
_WINDOWS = {
    "cic": (2, [1, -2 / 3]),
    "tsc": (3, [1, -1, 2 / 15]),
    "pcs": (4, [1, -4 / 3, 2 / 5, -4 / 315]),
}


def compute_mode_numbers(mesh_size: int) -> list[HostArray]:
    """Return the integer wave vectors of a real transform, as three arrays that broadcast."""
    full_axis = np.fft.ifftshift(np.arange(mesh_size) - mesh_size // 2)
    return [full_axis[:, None, None], full_axis[:, None], np.arange(mesh_size // 2 + 1)]


def use_fft_threads() -> AbstractContextManager[None]:
    """Run SciPy's transforms on as many threads as the kernels use."""
    return scipy.fft.set_workers(numba.get_num_threads())


@dataclass(frozen=True)
class Mesh:
    """A periodic mesh of `size`³ nodes, and the `window` with which points are painted on it."""

    box_size: float
    size: int
    window: str
    interlace: bool

    def __post_init__(self) -> None:
        box_size = validate_number(self.box_size, "box_size", positive=True, unit="Mpc/h")
        object.__setattr__(self, "box_size", box_size)
        if validate_integer(self.size, "the mesh", 4, 4096) % 2:
            raise InputError(f"the mesh must have an even size, not {self.size}")
        if self.window not in _WINDOWS:
            raise InputError(f"the window must be cic, tsc or pcs, not {self.window!r}")

    @property
    def fundamental(self) -> float:
        """The smallest wavenumber, in h/Mpc."""
        return 2 * math.pi / self.box_size

    def validate_wavenumber(self, wavenumber: float) -> None:
        """Reject a `wavenumber` above the Nyquist frequency."""
        if (min_size := 2 * math.ceil(wavenumber / self.fundamental - 1e-9)) > self.size:
            raise InputError(
                f"k = {wavenumber:g} h/Mpc needs a mesh of at least {min_size}, not {self.size}"
            )

    def compute_mode_thresholds(self, edges: HostArray) -> HostArray:
        """Convert `edges` in k to lower bounds on the squared mode number.

        A mode on an edge belongs above it, whatever the rounding of the edge; n = 0 is in no bin.
        """
        return np.maximum((edges / self.fundamental) ** 2 * (1 - 1e-12), 0.5)

    def compute_window_factor(self, mode_numbers: HostArray) -> HostArray:
        """Return the factor by which painting damps the `mode_numbers` of one axis."""
        order, coefficients = _WINDOWS[self.window]
        if self.interlace:
            return np.sinc(mode_numbers / self.size) ** order
        squared_sine = np.sin(math.pi * mode_numbers / self.size) ** 2
        return np.sqrt(np.polynomial.polynomial.polyval(squared_sine, coefficients))

    def transform_points(self, points: WeightedPoints, backend: Backend) -> Array:
        """Return the mean of exp(-i k x) over `points`, times the window factor, as complex64."""
        scale = 1 / (points.compute_total_weight() * (2 if self.interlace else 1))

        def compute_modes(shift: float) -> Array:
            field = backend.load_kernels("painting").paint_mesh(
                *points, self.box_size, self.size, _WINDOWS[self.window][0], shift
            )
            field *= scale
            with use_fft_threads():
                return backend.fft.rfftn(field)

        modes = compute_modes(0.0)
        if self.interlace:
            # A second mesh, half a cell along the diagonal, cancels the odd aliases.
            shifted = compute_modes(0.5)
            x, y, z = (
                np.exp(1j * math.pi * n / self.size).astype(np.complex64)
                for n in compute_mode_numbers(self.size)
            )
            shifted *= backend.asarray(x)
            shifted *= backend.asarray(y * z)
            modes += shifted
        return modes


@dataclass(frozen=True, eq=False)
class PowerSpectrum:
    """Multipoles about the z axis in (Mpc/h)³, by bin in h/Mpc. Bins without modes are NaN."""

    edges: HostArray
    k: HostArray  # the mean over each bin's modes
    modes: HostArray  # counting k and -k
    p0: HostArray  # with the shot noise subtracted
    p2: HostArray
    p4: HostArray
    shot_noise: float


def power_spectrum(
    position: Any,
    *,
    box_size: float,
    k_edges: Any = None,
    mesh: int = defaults.MESH_SIZE,
    window: str = defaults.MESH_WINDOW,
    interlace: bool = True,
    weights: Any = None,
    other: Any = None,
    other_weights: Any = None,
    backend: str | Backend = "auto",
) -> PowerSpectrum:
    """Measure P_0, P_2 and P_4 of `position`, or of its cross spectrum with `other`.

    Positions and `box_size` are in Mpc/h. Points are painted with their `weights` or
    `other_weights` on `mesh`³ nodes with the `window` (cic, tsc or pcs), which is then divided out.
    `interlace` cancels the leading aliases with a second mesh. `backend` is as in `pair_counts`.

    Bins include their lower edge. `k_edges` are in h/Mpc, and by default step by 2π / `box_size` up
    to the Nyquist frequency. No shot noise is subtracted from a cross spectrum, which is correct if
    the two samples have no common points.
    """
    grid, backend = Mesh(box_size, mesh, window, interlace), get_backend(backend)
    if k_edges is None:
        edges = grid.fundamental * np.arange(1, mesh // 2 + 1)
    else:
        edges = validate_edges(k_edges, "k_edges", "h/Mpc")
    grid.validate_wavenumber(edges[-1])
    with backend.report_out_of_memory():
        points, partner = validate_point_sets(
            position, weights, other, other_weights, grid.box_size, backend
        )
    with (
        progress.track_step("Measuring the power spectrum"),
        backend.report_out_of_memory("a smaller --mesh"),
    ):
        first = grid.transform_points(points, backend)
        second = first if partner is None else grid.transform_points(partner, backend)
        modes, k, power, power_mu2, power_mu4 = _sum_shells(first, second, grid, edges, backend)
    volume, shot_noise = grid.box_size**3, 0.0
    if other is None:
        shot_noise = volume * points.sum_weight_powers(2) / points.sum_weight_powers(1) ** 2
    return PowerSpectrum(
        edges=edges,
        k=grid.fundamental * divide_or_nan(k, modes),
        modes=modes.astype(np.int64),
        p0=volume * divide_or_nan(power, modes) - shot_noise,
        p2=volume * 5 * divide_or_nan(3 * power_mu2 - power, 2 * modes),
        p4=volume * 9 * divide_or_nan(35 * power_mu4 - 30 * power_mu2 + 3 * power, 8 * modes),
        shot_noise=shot_noise,
    )


def _sum_shells(
    first: Array, second: Array, grid: Mesh, edges: HostArray, backend: Backend
) -> HostArray:
    """Return the sums of 1, |n|, P, P μ² and P μ⁴ over the modes n of each bin.

    Everything but P is even along each axis, so P is first summed over the signs of n. No bin
    includes the Nyquist planes.
    """
    xp, half = backend.xp, grid.size // 2
    mode_numbers = np.arange(half)
    squares = backend.asarray(mode_numbers**2)
    gain = backend.asarray(grid.compute_window_factor(mode_numbers) ** -2.0)
    sign_counts = backend.asarray(np.where(mode_numbers == 0, 1.0, 2.0))
    thresholds = grid.compute_mode_thresholds(edges)
    shells = backend.asarray(np.searchsorted(thresholds, np.arange(3 * half**2), side="right"))
    sums = xp.zeros((5, len(edges) + 1), np.float64)
    step = max(backend.chunk_size // half**2, 1)
    for start in range(0, half, step):
        planes = xp.arange(start, min(start + step, half))
        folded_x: Array = 0
        for rows in planes, (grid.size - planes) % grid.size:
            a, b = first[rows, :, :half], second[rows, :, :half]
            folded_x = folded_x + a.real * b.real + a.imag * b.imag
        folded = folded_x[:, :half] + folded_x[:, (grid.size - xp.arange(half)) % grid.size]
        count = sign_counts[planes, None, None] * (sign_counts[:, None] * sign_counts)
        power = folded * count * (gain[planes, None, None] / 4 * (gain[:, None] * gain))
        squared_norm = squares[planes, None, None] + (squares[:, None] + squares)
        mu2 = squares / xp.maximum(squared_norm, 1)
        bins = shells[squared_norm].ravel()
        terms = count, count * xp.sqrt(squared_norm), power, power * mu2, power * mu2 * mu2
        for row, values in enumerate(terms):
            sums[row] += xp.bincount(bins, values.ravel(), len(edges) + 1)
    return to_host(sums)[:, 1:-1]


@dataclass(frozen=True, eq=False)
class Bispectrum:
    """The bispectrum by angle, with the shot noise subtracted. Angles without triangles are NaN."""

    theta: HostArray
    k3: HostArray
    triangles: HostArray
    b: HostArray  # in (Mpc/h)⁶
    q: HostArray  # the reduced bispectrum, B / (P1 P2 + P2 P3 + P3 P1)
    shot_noise: HostArray  # of B


def bispectrum(
    position: Any,
    k1: float,
    k2: float,
    *,
    box_size: float,
    theta: Any = None,
    width: float | None = None,
    mesh: int = defaults.MESH_SIZE,
    window: str = defaults.MESH_WINDOW,
    interlace: bool = True,
    weights: Any = None,
    backend: str | Backend = "auto",
) -> Bispectrum:
    """Measure the mean of δ(k1) δ(k2) δ(k3) over closed triangles, by the angle between two sides.

    Each side lies in a shell of `width`, by default 4π / `box_size`, about its length: `k1`, `k2`
    or |k1 + k2|, all in h/Mpc. `theta` is in radians, by default 19 angles from 0 to π. `position`,
    `box_size`, `mesh`, `window`, `interlace`, `weights` and `backend` are as in `power_spectrum`.
    """
    grid, backend = Mesh(box_size, mesh, window, interlace), get_backend(backend)
    width = 2 * grid.fundamental if width is None else width
    k1, k2, width = (
        validate_number(value, name, positive=True, unit="h/Mpc")
        for name, value in (("k1", k1), ("k2", k2), ("width", width))
    )
    theta = np.linspace(0, math.pi, 19) if theta is None else theta
    theta = to_host(validate_array(theta, "theta", unit="rad")).astype(float)
    if len(theta) == 0 or np.abs(theta).max() > math.pi + 1e-6:
        raise InputError("theta must contain angles in radians, up to π")
    k3 = np.hypot(k1 + k2 * np.cos(theta), k2 * np.sin(theta))
    lengths = np.array([k1, k2, *k3])
    grid.validate_wavenumber(lengths.max() + width / 2)
    with backend.report_out_of_memory():
        points = validate_point_sets(position, weights, None, None, grid.box_size, backend)[0]
    shells = grid.compute_mode_thresholds(np.maximum(lengths[:, None] + [-width / 2, width / 2], 0))
    with (
        progress.track_step("Measuring the bispectrum"),
        backend.report_out_of_memory("a smaller --mesh"),
    ):
        sums = _sum_triangles(grid.transform_points(points, backend), grid, shells, backend)

    volume, triangles, total = grid.box_size**3, np.round(sums[0]), points.sum_weight_powers(1)
    second_moment, third_moment = (points.sum_weight_powers(n) / total**n for n in (2, 3))
    p1, p2, p3 = volume * (divide_or_nan(sums[2:], triangles) - second_moment)
    shot_noise = volume * second_moment * (p1 + p2 + p3) + volume**2 * third_moment
    b = volume**2 * divide_or_nan(sums[1], triangles) - shot_noise
    q = divide_or_nan(b, p1 * p2 + p2 * p3 + p3 * p1)
    return Bispectrum(theta, k3, triangles.astype(np.int64), b, q, shot_noise)


def _sum_triangles(modes: Array, grid: Mesh, shells: HostArray, backend: Backend) -> HostArray:
    """Return the sums of 1, δ1 δ2 δ3, |δ1|², |δ2|² and |δ3|² over the triangles of each angle.

    The first two `shells` are convolved once for all angles, by transforms on the smallest mesh on
    which no triangle closes through the periodic boundary.
    """
    xp, fft = backend.xp, backend.fft
    radii = np.sqrt(shells[:, 1])
    min_half_size = int(max((radii[0] + radii[1] + radii[2:].max()) / 2, radii.max())) + 1
    x, y, z = mode_numbers = compute_mode_numbers(2 * scipy.fft.next_fast_len(min_half_size))
    squared_norm = backend.asarray(x**2) + backend.asarray(y**2 + z**2)
    # Modes beyond the painted mesh lie in no shell, so their values do not matter.
    clipped = [np.clip(n, 1 - grid.size // 2, grid.size // 2 - 1) for n in mode_numbers]
    delta = modes[tuple(backend.asarray(n % grid.size) for n in clipped)].astype(np.complex128)
    for n in clipped:
        delta /= backend.asarray(grid.compute_window_factor(n))
    power = delta.real**2 + delta.imag**2
    masks = ((squared_norm >= low) & (squared_norm < high) for low, high in shells.tolist())
    first, second = next(masks), next(masks)

    def to_field(values: Array) -> Array:
        return fft.irfftn(values.astype(np.complex128), norm="forward")

    def transform_product(a: Array, b: Array) -> Array:
        return fft.rfftn(a * b, norm="forward")

    with use_fft_threads():
        first_field, second_field = to_field(first), to_field(second)
        triangles = transform_product(first_field, second_field).real
        terms = [
            triangles,
            (
                transform_product(to_field(delta * first), to_field(delta * second)) * delta.conj()
            ).real,
            transform_product(to_field(power * first), second_field).real,
            transform_product(first_field, to_field(power * second)).real,
            triangles * power,
        ]
    sign_counts = xp.where(backend.asarray(z) == 0, 1.0, 2.0)
    terms = [term * sign_counts for term in terms]
    return np.array([[float(term[mask].sum()) for term in terms] for mask in masks]).T
