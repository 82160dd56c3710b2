"""Trace rays from the observer through lens planes, and lens the sources between the planes.

With f(χ) the transverse distance and c = f'/f, which is 1/χ in flat space, a plane at χ_k lenses a
source at χ with the weight f(χ - χ_k)/f(χ) = f'(χ_k) - c(χ) f(χ_k). A ray's offset and Jacobian are
therefore linear in c behind any set of planes. The tracer stores the constant and the slope, and
each plane adds to both: this is the multi-plane recurrence, and it holds at every distance.
"""

import math

import numpy as np

from addgals_gpu.backend import Array, Backend, HostArray, get_array_module, to_host
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.lensing.alignments import compute_intrinsic_shear
from addgals_gpu.lensing.plane import Plane
from addgals_gpu.lensing.ray_grid import RayGrid
from addgals_gpu.sky.coordinates import compute_angles
from addgals_gpu.sky.distances import SPEED_OF_LIGHT
from cpu_fallback.rays import BLOCK_SIZE, STATE_SIZE

MAX_MAGNIFICATION = 100.0
"""The cap on 1 / |det A|, which diverges on a critical curve, where a galaxy's size limits it."""

_MIN_DISTANCE = 1e-6  # in Mpc/h; nearer sources and planes have no matter in front of them
_CPU_CHUNK_SIZE = 1 << 14  # rays or sources whose temporary arrays fit a core's cache
_GPU_CHUNK_SIZE = 1 << 23


class RayTracer:
    """The rays of a `RayGrid`, behind the planes that `advance` has added in order of distance.

    With `born`, planes are sampled along undeflected rays, and do not couple. The array `state` is
    all that changes, so a tracer that is given it continues at the next plane.
    """

    def __init__(
        self,
        rays: RayGrid,
        cosmology: Cosmology,
        backend: Backend,
        *,
        born: bool = False,
        state: Array | None = None,
    ) -> None:
        self._cosmology, self._backend, self._coupling = cosmology, backend, float(not born)
        self._kernels, self._blocks = backend.load_kernels("rays"), rays.upload(backend)
        self._chunk_size = _CPU_CHUNK_SIZE if backend.xp is np else _GPU_CHUNK_SIZE
        shape = rays.ray_count + 1, STATE_SIZE
        if state is None:
            self.state = backend.xp.zeros(shape, np.float32)
        elif state.shape != shape or state.dtype != np.float32:
            raise ValueError(f"state must be float32 {shape}, not {state.dtype} {state.shape}")
        else:
            self.state = backend.asarray(state).copy()

    def advance(self, plane: Plane) -> None:
        """Deflect the rays at `plane`, after the sources that are nearest to it were lensed."""
        transverse, derivative = map(float, self._compute_transverse(np.float64(plane.distance)))
        scalars = derivative / max(transverse, _MIN_DISTANCE), self._coupling

        def deflect_blocks(blocks: slice) -> None:
            state = self.state[blocks.start * BLOCK_SIZE : blocks.stop * BLOCK_SIZE]
            corners = self._blocks.corners[blocks]
            directions, rotations = self._kernels.locate_rays(
                self._blocks, corners, state, *scalars
            )
            derivatives = plane.potential.sample(directions)
            # Only this call writes, and it allocates nothing, so a chunk can be retried.
            self._kernels.deflect_rays(
                state, derivatives, rotations, *scalars, -derivative, transverse
            )

        block_count, chunk_size = len(self._blocks.corners), self._chunk_size // BLOCK_SIZE
        self._backend.map_chunks(deflect_blocks, block_count, chunk_size=chunk_size, parallel=True)

    def lens_sources(
        self, position: Array, plane: Plane | None, *, alignment_amplitude: float = 0.0
    ) -> dict[str, HostArray]:
        """Return the columns of the images of the sources at `position`, in comoving Mpc/h.

        `plane` is the next plane, whose range contains the sources, or None behind the last one.
        The columns are ``ra``, ``dec``, ``kappa``, ``gamma1``, ``gamma2``, ``rotation`` and
        ``magnification``, on TreeCorr's axes west and north. With an `alignment_amplitude`,
        ``gamma1_ia`` and ``gamma2_ia`` are the intrinsic shear.
        """
        names = ["kappa", "gamma1", "gamma2", "rotation", "magnification"]
        names += ["gamma1_ia", "gamma2_ia"] if alignment_amplitude else []
        columns = {name: np.empty(len(position)) for name in ("ra", "dec")}
        columns |= {name: np.empty(len(position), np.float32) for name in names}
        xp = self._backend.xp

        def lens_rows(rows: slice) -> None:
            directions = xp.ascontiguousarray(
                self._backend.asarray(position[rows]).astype(np.float64)
            )
            distances = xp.sqrt(sum(directions[:, axis] ** 2 for axis in range(3)))
            directions[:, 0] += distances == 0  # RA and Dec are 0 at the observer
            directions /= (distances + (distances == 0))[:, None]
            images, values = self._find_images(directions, distances, plane, is_observed=False)
            columns["ra"][rows], columns["dec"][rows] = compute_angles(to_host(images))
            kappa, gamma1, gamma2, rotation, shear1, shear2 = to_host(values)
            determinant = (1 - kappa) ** 2 - gamma1**2 - gamma2**2 + rotation**2
            magnification = 1 / np.maximum(np.abs(determinant), 1 / MAX_MAGNIFICATION)
            results = [kappa, gamma1, -gamma2, -rotation, magnification]
            if alignment_amplitude:
                mean = plane.mean_convergence if plane and plane.mean_convergence else math.inf
                tidal_shear = np.array([shear1, -shear2]) / mean
                results += list(
                    compute_intrinsic_shear(
                        tidal_shear, to_host(distances), self._cosmology, alignment_amplitude
                    )
                )
            for name, result in zip(names, results, strict=True):
                columns[name][rows] = result

        self._backend.map_chunks(
            lens_rows, len(position), chunk_size=self._chunk_size, parallel=True
        )
        return columns

    def compute_convergence(
        self, directions: Array, distance: float, plane: Plane | None
    ) -> HostArray:
        """Return κ in the observed unit `directions`, for sources at `distance` in Mpc/h.

        `plane` is that of `lens_sources`. It is sampled in the observed directions, since its
        weight is at most half a shell's width over `distance`.
        """
        kappa, xp = np.empty(len(directions), np.float32), self._backend.xp

        def sample_rows(rows: slice) -> None:
            chunk = xp.ascontiguousarray(self._backend.asarray(directions[rows]), np.float64)
            distances = xp.full(len(chunk), distance, np.float64)
            kappa[rows] = to_host(
                self._find_images(chunk, distances, plane, is_observed=True)[1][0]
            )

        self._backend.map_chunks(
            sample_rows, len(directions), chunk_size=self._chunk_size, parallel=True
        )
        return kappa

    def _find_images(
        self, directions: Array, distances: Array, plane: Plane | None, *, is_observed: bool
    ) -> tuple[Array, Array]:
        xp = self._backend.xp
        distances = xp.maximum(distances, _MIN_DISTANCE)
        transverse, derivative = self._compute_transverse(distances)
        if plane is None:
            derivatives, weights = xp.zeros((len(distances), 5), np.float32), 0 * distances
        else:
            derivatives = plane.potential.sample(directions)
            separations = xp.maximum(distances - plane.distance, 0)
            weights = self._compute_transverse(separations)[0] / transverse
        arrays = directions, derivative / transverse, derivatives, weights
        return self._kernels.find_images(
            self._blocks, self.state, *arrays, self._coupling, is_observed
        )

    def _compute_transverse(self, distance: Array) -> tuple[Array, Array | float]:
        """Return the transverse comoving distance at `distance`, and its derivative."""
        curvature, xp = self._cosmology.Ok0, get_array_module(distance)
        if abs(curvature) < 1e-12:
            return distance, 1.0
        radius = SPEED_OF_LIGHT / 100 / math.sqrt(abs(curvature))
        sine, cosine = (xp.sinh, xp.cosh) if curvature > 0 else (xp.sin, xp.cos)
        return radius * sine(distance / radius), cosine(distance / radius)
