"""Compare mocks at survey depth with observations, and print the tables of docs/validation.md."""

import argparse
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from bench import survey_clustering as clustering
from bench import survey_held_out as held_out
from bench import survey_photometry as photometry
from bench import survey_shapes as shapes
from bench.survey_checks import Check
from bench.survey_mocks import SurveyMocks
from bench.tools import DATA_DIRECTORY, select_size, start_table

_BOX_CHECKS = clustering.check_bias, clustering.check_wp, clustering.check_satellite_colours

SECTIONS: dict[str, list[Callable[[SurveyMocks], Iterator[Check]]]] = {
    "trained": [partial(function, model="trained") for function in _BOX_CHECKS],
    "default": [partial(function, model="default") for function in _BOX_CHECKS],
    "deep": [
        photometry.check_counts,
        photometry.check_redshifts,
        photometry.check_colours,
        photometry.check_central_colours,
    ],
    "desi": [photometry.check_desi],
    "shapes": [
        shapes.check_fitted_galaxies,
        shapes.check_distant_sizes,
        shapes.check_local_sizes,
        shapes.check_ellipticities,
    ],
    "held_out": [
        held_out.check_zcosmos_redshifts,
        held_out.check_zcosmos_colours,
        held_out.check_zcosmos_luminosities,
        held_out.check_zcosmos_clustering,
        held_out.check_deep2,
        held_out.check_red_sequence,
    ],
}


def main() -> None:
    """Print a table for each section that the command line names, or for all."""
    parser = argparse.ArgumentParser("python -m bench.survey", description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA_DIRECTORY, help="the parent of nbody/")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--model", help="a model to use in place of the default one")
    parser.add_argument("--z-max", type=float, default=3.0, help="the end of the deep survey")
    parser.add_argument("--seeds", type=int, default=select_size(6, tiny=2), help="of each box")
    parser.add_argument("--directory", type=Path, help="stores the mocks, and reuses those in it")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.directory or Path(temporary_directory)
        directory.mkdir(exist_ok=True)
        mocks = SurveyMocks(
            arguments.data, directory, arguments.model, arguments.z_max, arguments.seeds
        )
        for section in arguments.only:
            checks = [check for function in SECTIONS[section] for check in function(mocks)]
            add_row = start_table(section, ["quantity", "mock", "reference", "target", "verdict"])
            for check in checks:
                add_row(*(re.sub(r"(?<!\w)-(?=\d)", "−", cell) for cell in check.format_cells()))


if __name__ == "__main__":
    main()
