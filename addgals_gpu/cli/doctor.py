"""The command that checks an installation."""

import importlib.util
from itertools import chain

from typer import echo

from addgals_gpu.cli.options import print_summary
from addgals_gpu.errors import InputError


def run_doctor() -> None:
    """Show the backends found, and check every kernel on the CPU and on each GPU, and cuML."""
    from addgals_gpu.doctor.checks import CheckResult, check_cuml, check_kernels
    from addgals_gpu.doctor.machine import describe_machine, list_devices

    print_summary(dict(describe_machine()))
    devices = list_devices()
    gpu_text = ", and each GPU against the CPU" if devices else ""
    echo(f"\nChecking the CPU against brute force{gpu_text}. The first run compiles the kernels.")
    library_results = []
    if importlib.util.find_spec("cuml"):
        if (cuml_error := check_cuml()) and not devices:  # then no command would use it
            echo(f"cuML cannot train a forest without a GPU: {cuml_error}")
        else:
            library_results.append(CheckResult("Forest training", {"cuML": cuml_error}))
    failed_count = check_count = 0
    for name, errors in chain(library_results, check_kernels(devices)):
        cells = (f"{device} {'FAILED' if error else 'ok'}" for device, error in errors.items())
        echo(f"{name:38}{'  '.join(cells)}")
        for device, error in errors.items():
            if error:
                echo(f"    {device}: {error}")
            failed_count, check_count = failed_count + bool(error), check_count + 1
    if failed_count:
        raise InputError(
            f"{failed_count} of {check_count} checks failed; do not use a backend that failed, "
            "and report this output"
        )
    echo(f"All {check_count} checks passed{'' if devices else '; no GPU was checked'}.")
