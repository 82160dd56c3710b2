"""Ray tracing of Gaussian shells, against pyccl and Dorian."""

import numpy as np
import pytest

from bench.ray_tracing import compare_with_pyccl, run_dorian, run_tracer, write_shells


def test_spectra_match_pyccl_without_b_modes():
    pytest.importorskip("pyccl")
    ratios = compare_with_pyccl(ring_count=108, shell_count=32)
    assert len(ratios["multipole"]) > 5
    for name in "convergence", "shear", "intrinsic", "shear × intrinsic":
        np.testing.assert_allclose(ratios[name], 1, 0.02, err_msg=name)
    assert ratios["B / E"].max() < 1e-3


def test_maps_correlate_with_dorian(tmp_path):
    pytest.importorskip("dorian")
    write_shells(tmp_path, 32, 3)
    maps, reference = run_tracer(tmp_path, 32, 3)[2], run_dorian(tmp_path, 32, "ngp")[2]
    for actual, expected in zip(maps, reference, strict=True):
        assert np.corrcoef(actual, expected)[0, 1] > 0.99
        assert actual.std() == pytest.approx(expected.std(), 0.06)
