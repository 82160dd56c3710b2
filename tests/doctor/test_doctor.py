"""`addgals doctor` reaches every kernel, detects bugs, and reports why a backend is missing."""

import logging
import re
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

import gpukernels
from addgals_gpu import InputError
from addgals_gpu.backend import get_backend
from addgals_gpu.doctor import checks, machine
from cpu_fallback import spheres
from gpukernels import launch
from tests.emulation.machine import MACHINE
from tests.support import fake_cuml
from tests.support.cuda_builds import BUILDS

KERNELS = {
    name
    for file in Path(gpukernels.__file__).parent.glob("*.cu")
    for name in re.findall(r"^KERNEL (\w+)", file.read_text("utf-8"), re.MULTILINE)
}


@pytest.fixture
def run_doctor(monkeypatch):
    """Return a function that runs the command on few points, for the cases whose names match."""
    pytest.importorskip("typer")
    from addgals_gpu.cli.doctor import run_doctor

    def run_selected(names):
        cases = checks.build_all_cases(checks.CPU_POINT_COUNT)
        selected = [case for case in cases if re.fullmatch(names, case.name)]
        with monkeypatch.context() as patch:
            patch.setattr(checks, "build_all_cases", lambda count: selected)
            patch.setattr(machine, "_describe_jax", str)  # slow to import
            patch.setattr(machine, "_describe_mpi", str)
            run_doctor()

    return run_selected


@pytest.mark.emulated
def test_every_kernel_is_checked_and_passes(emulated_cupy, run_doctor, capsys):
    run_doctor("(?!Painting, [CP])[^6]*|Nearest host, float64")  # other builds take long to emulate
    assert {name for name, _ in MACHINE.launches} == KERNELS
    output = capsys.readouterr().out
    assert re.search(r"GPU 0 +Emulated GPU, sm_90, 8.6 of 8.6 GB free", output)
    assert re.search(r"Nearest host, float64 +CPU ok  GPU 0 ok", output)
    assert re.search(r"All \d+ checks passed\.", output)


def test_every_kernel_build_has_a_case(emulated_cupy, monkeypatch):
    """This includes the float64 builds of the files that use the type ``real``."""

    class BuildReachedError(Exception):
        pass

    def compile_module(cupy, file, real, **defines):
        if file == "tree.cu":  # its kernels precede the others
            return original(cupy, file, real, **defines)
        builds.add((file, real.str[1:], tuple(defines.items())))
        if file in ("spheres.cu", "group_moments.cu"):  # their first kernels are always float32
            return original(cupy, file, real, **defines)
        raise BuildReachedError

    builds, original = set(), launch._compile_module
    monkeypatch.setattr(launch, "_compile_module", compile_module)
    for case in checks.build_all_cases(checks.CPU_POINT_COUNT):
        with suppress(BuildReachedError):
            checks.run_case(case, get_backend("gpu"))
    expected = {
        (file, real, tuple(defines.items())) for file, real, defines in BUILDS if file != "tree.cu"
    }
    assert builds == expected


@pytest.mark.gpu
def test_a_real_gpu_passes():
    if not (devices := machine.list_devices()):
        pytest.skip("no GPU")
    assert [check for check in checks.check_kernels(devices) if any(check.errors.values())] == []


def test_every_case_detects_one_wrong_value():
    for case in checks.build_all_cases(checks.CPU_POINT_COUNT):
        expected = case.compute_expected()
        perturbed = expected.astype(float)
        perturbed.flat[abs(perturbed).argmax()] *= 1.01
        assert checks.describe_difference(
            case, perturbed, expected, max(case.cpu_tolerance, case.gpu_tolerance)
        ), case.name


@pytest.mark.emulated
def test_bug_in_a_cuda_file_is_detected(emulated_cupy, run_doctor, monkeypatch, capsys):
    source = launch.build_source
    monkeypatch.setattr(  # the box is no longer periodic
        launch, "build_source", lambda *a, **k: source(*a, **k).replace("period - direct", "period")
    )
    with pytest.raises(InputError, match="1 of 4 checks failed"):
        run_doctor("Nearest host|Fluxes")
    assert re.search(r"host +CPU ok  GPU 0 FAILED\n +GPU 0: \d+ of 1,200", capsys.readouterr().out)


@pytest.mark.emulated
def test_out_of_memory_fails_only_that_device(emulated_cupy, run_doctor, capsys):
    MACHINE.reset(gpus=3)
    MACHINE.gpus[1].capacity = 1000
    with pytest.raises(InputError, match="1 of 4 checks failed"):
        run_doctor("Fluxes")
    assert "GPU 0 ok  GPU 1 FAILED  GPU 2 ok\n    GPU 1: OutOfMemory" in capsys.readouterr().out
    assert set(MACHINE.launches) == {("interpolate_fluxes", 0), ("interpolate_fluxes", 2)}


def test_without_cupy_the_cpu_is_checked(run_doctor, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", None)
    run_doctor("Nearest host")
    output = capsys.readouterr().out
    assert re.search(r"CuPy +not usable .*install the extra", output)
    assert "All 1 checks passed; no GPU was checked" in output
    original = spheres.find_deepest_spheres
    monkeypatch.setattr(
        spheres, "find_deepest_spheres", lambda points, lists: original(points / 2, lists)
    )
    with pytest.raises(InputError, match="1 of 1 checks failed"):
        run_doctor("Nearest host")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (RuntimeError('Failure finding "libnvrtc.so.13"'), "cannot run a kernel .*libnvrtc"),
        (PermissionError(13, "Permission denied"), "set CUPY_CACHE_DIR"),
    ],
)
def test_gpu_that_cannot_compile_is_not_selected(
    emulated_cupy, monkeypatch, caplog, error, message
):
    def raise_error(count):
        raise error

    monkeypatch.setattr(emulated_cupy, "arange", raise_error)
    with caplog.at_level(logging.WARNING):
        assert get_backend("auto").name == "cpu"
    assert re.search(message, caplog.text)
    with pytest.raises(InputError, match=message):
        get_backend("gpu")


def test_unwritable_cache_and_old_driver_are_reported(emulated_cupy, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(emulated_cupy.cuda.runtime, "driverGetVersion", lambda: 12040)
    monkeypatch.setitem(sys.modules, "mpi4py", SimpleNamespace())
    monkeypatch.setattr(machine, "_describe_jax", str)
    descriptions = dict(machine.describe_machine())
    assert "is not writable): set CUPY_CACHE_DIR" in descriptions["GPU kernels' cache"]
    assert "too new for the driver" in descriptions["CuPy"]
    assert descriptions["MPI"].startswith("not usable")


def test_doctor_trains_a_forest_with_an_installed_cuml(run_doctor, monkeypatch, tmp_path, capsys):
    fake_cuml.install_fake_cuml(monkeypatch, tmp_path)
    monkeypatch.setattr(machine, "list_devices", list)
    run_doctor("no kernel")
    assert re.search(r"Forest training +cuML ok\nAll 1 checks passed", capsys.readouterr().out)
    fit = fake_cuml.RandomForestRegressor.fit
    monkeypatch.setattr(fake_cuml.RandomForestRegressor, "fit", lambda s, x, y: fit(s, x, y[::-1]))
    run_doctor("no kernel")
    assert "without a GPU: the forest's median error is" in capsys.readouterr().out
    monkeypatch.setattr(machine, "describe_machine", list)
    monkeypatch.setattr(machine, "list_devices", lambda: [0])
    monkeypatch.setattr(checks, "check_kernels", lambda devices: [])
    with pytest.raises(InputError, match="1 of 1 checks failed"):
        run_doctor("no kernel")
