"""R_delta's floor on an H100, from counted operations: ``python -m bench.gpu_floor [SIDE]``.

It needs no GPU: the tests' emulator runs the CUDA kernels, and counts their squared distances.
"""

import importlib
import sys

import numpy as np

import addgals_gpu as ag
from bench.tools import draw_halo_cloud, select_size, start_table
from gpukernels import launch

# NVIDIA's peak for the H100 SXM is 67 TFLOPS in float32, where a fused multiply-add counts twice.
_INSTRUCTIONS_PER_SECOND = 67e12 / 2
_INSTRUCTION_COUNT = 8  # of a squared distance: 3 differences, 3 products and 2 sums, none fused


def main() -> None:
    """Count the distances for synthetic halos, with one point per (0.5 Mpc/h)³."""
    emulation = importlib.import_module("tests.emulation")
    cupy = sys.modules["cupy"] = emulation.Cupy(descending=False)
    size = int(sys.argv[1]) if len(sys.argv) > 1 else select_size(32, tiny=9)
    points = draw_halo_cloud(size**3, size / 2)
    add_row = start_table(f"{size}³ points", ["k", "distances per query", "maximum queries/s"])
    for k in 30, 111, 538:
        code = launch.build_source("neighbors.cu", np.float32)
        module = cupy.RawModule(code=code, options=launch.OPTIONS)
        before = module.count_multiplications()
        ag.kth_neighbor_distance(points, k, box_size=size / 2, backend="gpu")
        distance_count = (module.count_multiplications() - before) / 3 / len(points)
        max_rate = _INSTRUCTIONS_PER_SECOND / (_INSTRUCTION_COUNT * distance_count)
        add_row(k, round(distance_count), max_rate)


if __name__ == "__main__":
    main()
