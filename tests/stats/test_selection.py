"""Conditions select the rows that NumPy does, and are never run as code."""

import contextlib
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import addgals_gpu as ag
from addgals_gpu.catalog import get_complete_range
from addgals_gpu.stats import select

RNG = np.random.default_rng(0)
G, R = RNG.uniform(18, 24, (2, 200)).astype(np.float32)
R[0] = 22.1
ROW, FLAG, POSITION = np.arange(200, dtype=np.uint8), RNG.random(200) < 0.5, RNG.random((200, 3))
NULLABLE = np.where(ROW % 3, G, np.nan)
COLUMNS = {"row": ROW, "g": G, "R": R, "central": FLAG, "position": POSITION, "lambda": NULLABLE}
COLUMNS |= {"id": 2**60 + ROW.astype(np.int64), "mag_r": G - 42, "name": ROW.astype(str)}
CATALOG = ag.Catalog(COLUMNS, {"settings": {"mag_limit": -18}})


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("g < 22.5", G < 22.5),
        (" G<=2.2e1\n", G <= 22),
        ("r = 22.1", ROW == 0),
        ("19 <= g < 21", (G >= 19) & (G < 21)),
        ("g - r > 0.5 AND r < 23", (G - R > 0.5) & (R < 23)),
        ("g < 19 | r < 19 & central", (G < 19) | (R < 19) & FLAG),
        ("(g < 19 || r < 19) && !central", ((G < 19) | (R < 19)) & ~FLAG),
        ("central == true or row != 7", FLAG | (ROW != 7)),
        ("g − r ≥ −1", G - R >= -1),
        ("abs(g - r) < sqrt(2) * log10(r) / 2", abs(G - R) < 2**0.5 * np.log10(R) / 2),
        ("position[0]^2 + position[2]**2 < 0.5", POSITION[:, 0] ** 2 + POSITION[:, 2] ** 2 < 0.5),
        ("row - 100 < 0 and row % 2 == 1", (ROW < 100) & (ROW % 2 == 1)),
        ("row in (1, 5, 1000)", np.isin(ROW, [1, 5])),
        ("row not in [1, 5]", ~np.isin(ROW, [1, 5])),
        (f"id == {2**60 + 3}", ROW == 3),
        ("not `lambda` < 21", NULLABLE >= 21),
        ("`lambda` != 3 or central", np.isfinite(NULLABLE) | FLAG),
        ("g < 9**9**9**9 and g < inf and g < 1" + "0" * 400, G > 0),
        (["g < 20", "r > 20"], (G < 20) & (R > 20)),
    ],
)
def test_condition_selects_the_expected_rows(condition, expected):
    np.testing.assert_array_equal(select(CATALOG, condition)["row"], ROW[expected])


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("", "syntax is invalid"),
        ("g <", "syntax is invalid"),
        ("g < 22,5", "is not a condition"),
        ("g", "g is not a condition"),
        ("g - r", "is not a condition"),
        ("1 < 2", "uses no column"),
        ("centrall", "did you mean central?"),
        ("position < 1", "such as position[0]"),
        ("position[3] < 1", "no component 3"),
        ("name > 1", "must contain numbers"),
        ("g < 20 # and r < 20", "# is not allowed"),
        ("__import__('os').getcwd() == 1", "' is not allowed"),
        ("g.max() > 1", "is not a number"),
        ("open(g) > 1", "is not a number"),
        ("g > 30", "is empty: no row has g > 30"),
        ("mag_r < -17", "ends at magnitude -18"),
        ("g" + " + g" * 200 + " > 1", "nested more than 100"),
        ("g > 1 and " * 2000, "the limit is 10,000"),
        (22.5, "must be text"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_rejects_invalid_condition(condition, message):
    with pytest.raises(ag.InputError, match=re.escape(message)):
        select(CATALOG, condition)


def test_bounds_narrow_the_complete_range():
    selected = select(CATALOG, "-19 > mag_r >= -22 and (g < 20 or mag_r < -21)")
    assert get_complete_range(selected, "mag_r") == (-22, -19)


TOKENS = (
    "g row central position ( ) [ ] , < == in and or not - + * / % ** 0 1.5 abs ` . None".split()
)


@given(st.lists(st.sampled_from(TOKENS), max_size=7).map(" ".join) | st.text(max_size=10))
def test_any_text_selects_rows_or_raises_input_error(text):
    with contextlib.suppress(ag.InputError):
        assert 0 < len(select(CATALOG, text)) <= len(CATALOG)
