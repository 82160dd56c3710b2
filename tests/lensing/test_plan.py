"""The choice of shells, geometry and resolution, and the inputs that are rejected."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from addgals_gpu.cosmology import Cosmology
from addgals_gpu.errors import InputError
from addgals_gpu.lensing.resolution import choose_geometry
from addgals_gpu.sky.footprints import FULL_SKY, Mask, SkyRange
from addgals_gpu.sky.regions import Region
from tests.support.cones import COSMOLOGY
from tests.support.lens_planes import create_lightcone, create_plan

FIELD = SkyRange((358, 2), (68, 70))


def create_header(footprint=FIELD, near=0, far=2000, spacing=1.0, **fields):
    """A lightcone without rows, whose particles would be `spacing` Mpc/h apart."""
    mass = COSMOLOGY.mean_density * spacing**3
    return create_lightcone(Region(footprint, near, far), particle_mass=mass, **fields)


@settings(max_examples=6)
@given(st.floats(1, 3000), st.floats(0.5, 3000))
def test_shells_are_thin_and_end_at_every_join(join, depth):
    plan = create_plan(create_header(far=join), create_header(near=join, far=join + depth))
    widths = np.diff(plan.edges)
    assert 0 < widths.min() <= widths.max() <= 1.00001 * min(25, (join + depth) / 16)
    ends = [plan.edges[[source.shells.start, source.shells.stop]] for source in plan.sources]
    assert [row["max_distance"] for row in plan.to_attrs()["simulations"]] == [join, join + depth]
    np.testing.assert_array_equal(ends, [[0, join], [join, join + depth]])


@pytest.mark.parametrize(
    ("footprint", "expected"),
    [
        (FIELD, "field"),
        (SkyRange(dec=(85, 90)), "field"),
        (SkyRange((0, 90), (0, 90)), "field"),
        (SkyRange(dec=(15, 90)), "sphere"),
        (SkyRange(dec=(-1, 1)), "sphere"),
        (Mask.from_pixels(8, [63, 704]), "sphere"),
        (FULL_SKY, "sphere"),
    ],
)
def test_geometry_follows_the_extent(footprint, expected):
    assert choose_geometry(footprint, "auto") == expected


def test_resolution_follows_the_density_and_not_the_memory():
    resolutions = [create_plan(create_header(spacing=s)).resolution for s in (0.1, 0.5, 1, 4, 20)]
    assert (np.diff(resolutions) > 0).all()
    assert resolutions[0] == pytest.approx(np.degrees(0.1 / 4 / 1000) * 60, rel=0.01)
    plan = create_plan(create_header(), max_bytes=1e9)
    assert (plan.resolution, plan.min_angle) == pytest.approx(
        np.multiply([1, 12], resolutions[2]), 0.01
    )


def test_default_resolution_of_a_large_survey_fits_a_workstation():
    pytest.importorskip("ducc0")
    for footprint in FULL_SKY, SkyRange((0, 90), (0, 90)):
        plan = create_plan(create_header(footprint, spacing=0.3), max_bytes=16e9)
        assert 4e9 < plan.memory_bytes < 16e9


def test_resolution_that_cannot_fit_names_one_that_does():
    with pytest.raises(InputError, match=r"0\.001 arcmin .* memory limit leaves 2\.0 GB") as error:
        create_plan(create_header(), resolution=0.001, max_bytes=2e9)
    resolution = float(re.search(r"--resolution ([\d.]+)", str(error.value))[1])
    assert create_plan(create_header(), resolution=resolution, max_bytes=2e9).memory_bytes > 1e9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resolution": 0}, "resolution must be"),
        ({"resolution": float("nan")}, "resolution must be"),
        ({"resolution": 300}, "from 0.001 to 100 arcmin, not 300"),
        ({"shell_width": -1}, "shell width must be"),
        ({"shell_width": 1e-9}, "more than 4,000 planes"),
        ({"geometry": "flat"}, "auto, field or sphere, not 'flat'"),
        ({"max_bytes": 1e6}, "; raise --memory$"),
    ],
)
def test_rejects_options(options, message):
    with pytest.raises(InputError, match=message):
        create_plan(create_header(), **options)


def test_rejects_a_lightcone_that_starts_behind_the_observer():
    with pytest.raises(InputError, match=r"cone\.h5 starts at z = 0\.1"):
        create_plan(create_header(near=300))
    reader = create_header()
    assert create_plan(reader, regions=[replace(reader.region, near=300)]).distances[0] < 25


def test_rejects_different_cosmologies():
    other = create_header(near=2000, far=3000, cosmology=Cosmology(0.25, 0.68), name="far.h5")
    with pytest.raises(InputError, match=r"cone\.h5 and far\.h5 have different cosmologies"):
        create_plan(create_header(), other)
