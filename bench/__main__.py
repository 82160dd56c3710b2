"""Run the CPU benchmarks, and print their tables in Markdown."""

import argparse
import importlib
import os
import platform
from pathlib import Path

import llvmlite.binding
import numba

from bench.tools import DATA_DIRECTORY

_MODULES = "density floor clustering startup photometry groups correction reading training accuracy"
_MODULES += " orphans environment lens_planes lensed_survey"

SUITES = {
    name.removeprefix("benchmark_"): function
    for module in _MODULES.split()
    for name, function in vars(importlib.import_module(f"bench.{module}")).items()
    if name.startswith("benchmark_")
}
"""Each function ``benchmark_NAME(data_directory)`` of those modules is the suite NAME."""


def main() -> None:
    """Run the suites named on the command line, or all."""
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA_DIRECTORY, help="the parent of nbody/")
    parser.add_argument("--only", nargs="+", choices=SUITES, default=SUITES)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(numba.get_num_threads())  # read when a peer is imported
    processor = llvmlite.binding.get_host_cpu_name()
    print(f"{numba.get_num_threads()} threads of {processor}, Python {platform.python_version()}")
    for name in arguments.only:
        SUITES[name](arguments.data)


if __name__ == "__main__":
    main()
