"""One halo correction for all snapshots of a lightcone."""

from dataclasses import replace

import h5py
import numpy as np
import pytest

import addgals_gpu as ag
from addgals_gpu.demo.files import write_snapshot
from tests.support.galaxies import assert_same_catalogs

REDSHIFTS = 0, 0.015, 0.03
CONFIG = """\
output: {output}
simulations:
  - {extra}
    z_max: 0.028
    build:
      snapshots: [snap0.hdf5, snap1.hdf5, snap2.hdf5]
      halos: [{halos}0.h5, {halos}1.h5, {halos}2.h5]
      buffer: 8
galaxies: {{min_halo_mass: 1e13}}
sky: {{footprint: {{ra: [0, 40], dec: [0, 20]}}, apparent_limit: 16}}
"""


@pytest.fixture
def addgals(simulation, tmp_path, run_in_process):
    """The true masses are 1.5 times the coarse ones at z = 0, and 1.7 times at z = 0.03."""
    groups = ag.find_groups(simulation[0], min_members=3, backend="cpu")
    columns = {name: getattr(simulation[0], name)[::7] for name in ("position", "velocity")}
    particles = replace(simulation[0], **columns, particle_mass=7 * groups.particle_mass)  # faster
    for index, (redshift, ratio) in enumerate(zip(REDSHIFTS, (1.5, 1.6, 1.7), strict=True)):
        write_snapshot(replace(particles, redshift=redshift), tmp_path / f"snap{index}.hdf5")
        ag.write_halos(low := replace(groups, redshift=redshift), f"low{index}.h5")
        high = replace(low, mass=ratio * low.mass, particle_mass=low.particle_mass / 8)
        ag.write_halos(high, f"high{index}.h5")
    run_in_process("correct train low2.h5 high2.h5 low0.h5 high0.h5 -o model.h5 --min-members 8")
    return run_in_process


def test_build_corrects_each_snapshot_at_its_redshift(addgals, simulation, tmp_path):
    for index in range(3):
        addgals(f"correct apply model.h5 low{index}.h5 -o corrected{index}.h5")
    for output, halos, extra in [
        ("expected.h5", "corrected", "particles: null"),
        ("view.h5", "low", "correction: model.h5"),
        ("file.h5", "low", "correction: model.h5\n    particles: cone.h5"),
    ]:
        addgals("run run.yaml", text := CONFIG.format(output=output, halos=halos, extra=extra))
    assert_same_catalogs(ag.read_catalog("view.h5"), ag.read_catalog("expected.h5"))
    with h5py.File("cone.h5") as file:
        ids, redshift, mass = (
            file["halos"][name][:] for name in ("snapshot_id", "snapshot_redshift", "mass")
        )
    low = ag.read_halos("low0.h5")
    order = np.argsort(low.id)
    ratio = mass / low.mass[order[np.searchsorted(low.id, ids, sorter=order)]]
    actual = [np.median(ratio[np.isclose(redshift, z, atol=1e-4)]) for z in REDSHIFTS]
    assert actual == pytest.approx([1.5, 1.6, 1.7], rel=0.02)

    addgals("correct train low0.h5 high0.h5 -o model.h5 --min-members 8 --overwrite")
    with pytest.raises(SystemExit, match=r"cone.h5 was built from other snapshots or settings"):
        addgals("run run.yaml", text.replace("file.h5", "other.h5"))
    with pytest.raises(SystemExit, match=r"low1.h5 has redshift 0.015, but the model .* has 0:"):
        addgals("run run.yaml --overwrite")
    with pytest.raises(ag.InputError, match="needs a halo list per snapshot"):
        ag.build_lightcone("snap0.hdf5", "empty.h5", z_max=0.01, correction="model.h5")

    write_snapshot(simulation[0], tmp_path / "full.hdf5")
    text = """\
output: out.h5
simulations:
  - {particles: full.hdf5, halos: new.h5, fof: {particle_features: false}, correction: model.h5}
"""
    with pytest.raises(SystemExit, match="uses the particle features"):
        addgals("run run.yaml", text)
    assert not (tmp_path / "new.h5").exists()
