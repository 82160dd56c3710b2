"""The commands ``stats`` and ``report``."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option, echo

from addgals_gpu import defaults
from addgals_gpu.cli.options import (
    BackendName,
    BackendOption,
    OverwriteOption,
    QuietOption,
    with_hints,
)

if TYPE_CHECKING:
    from addgals_gpu.io.hints import Hints

_STATISTICS = (
    "xi, wp, smu, multipoles, bias, power, bispectrum, luminosity-function, mass-function, "
    "occupation, clf, satellite-fraction, profile, wtheta, gammat or xipm."
)

_HalosOption = Annotated[
    Path | None, Option(help="The halo list, if the centrals do not mark all hosts.")
]
_ParticlesOption = Annotated[Path | None, Option(help="The snapshot, for the bias.")]

_log = logging.getLogger(__name__)


def _parse_edges(text: str | None) -> tuple[float, ...] | None:
    try:
        return None if text is None else tuple(map(float, text.replace(",", " ").split()))
    except ValueError as error:
        raise BadParameter(f"--edges must be numbers, such as 1,2,5, not {text!r}") from error


@with_hints
def stats(
    statistic: Annotated[str, Argument(help=_STATISTICS)],
    file: Annotated[
        Path, Argument(help="A catalogue or table, a halo list (its hosts) or a snapshot.")
    ],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help=".csv, or with covariances .h5, .fits or .parquet. Otherwise CSV is printed.",
        ),
    ] = None,
    select: Annotated[
        list[str] | None,
        Option(
            "--select",
            "--lens-select",
            help='A condition on any columns, such as "mag_des_y5_i < 22.5 and 0.2 < redshift '
            '< 0.4". For gammat it selects the lenses.',
        ),
    ] = None,
    cross_select: Annotated[
        list[str] | None,
        Option(
            "--cross-select",
            "--source-select",
            help="A condition that selects a second sample, from --cross or else from FILE. "
            "For gammat it selects the sources.",
        ),
    ] = None,
    mag_limit: Annotated[float | None, Option(help="Select galaxies brighter than this.")] = None,
    mag_bright: Annotated[
        float | None, Option(help="Select galaxies no brighter than this.")
    ] = None,
    min_mass: Annotated[
        float | None, Option(help="Select halo masses from this, in Msun/h.")
    ] = None,
    max_mass: Annotated[float | None, Option(help="Select halo masses below this.")] = None,
    colour: Annotated[
        str | None, Option("--colour", "--color", help="Select red or blue by the column g_r.")
    ] = None,
    central: Annotated[bool | None, Option(help="Select the centrals, or the others.")] = None,
    low: Annotated[
        float | None, Option("--min", help="The first bin edge. Angles are in degrees by default.")
    ] = None,
    high: Annotated[float | None, Option("--max", help="The last bin edge.")] = None,
    bins: Annotated[int | None, Option(help="The number of bins.")] = None,
    linear: Annotated[
        bool | None, Option("--linear/--log", help="The spacing of the bins.")
    ] = None,
    edges: Annotated[str | None, Option(help="All bin edges instead, such as 1,2,5.")] = None,
    angle_unit: Annotated[
        str | None, Option(help="Of angular bins: deg (the default), arcmin, arcsec or rad.")
    ] = None,
    shear: Annotated[
        str | None,
        Option(
            help="For gammat and xipm: shear (the default), ellipticity, reduced, intrinsic, "
            "or two columns such as g1,-g2."
        ),
    ] = None,
    exact: Annotated[
        bool | None,
        Option(
            "--exact/--pixels",
            help="Sum every pair on the sky, or pixels in wide bins. By default it is exact "
            "unless that takes minutes.",
        ),
    ] = None,
    pi_max: Annotated[
        float | None, Option(help=f"For wp and bias: {defaults.PI_MAX:g} Mpc/h, or box size / 4.")
    ] = None,
    mu_bins: Annotated[
        int | None,
        Option(
            help=f"For smu, {defaults.SMU_MU_BINS}; for multipoles, {defaults.MULTIPOLE_MU_BINS}."
        ),
    ] = None,
    jackknife: Annotated[
        int | None,
        Option(help=f"Regions for the errors: {defaults.JACKKNIFE_REGIONS}, or 0 for none."),
    ] = None,
    redshift_space: Annotated[
        bool, Option("--redshift-space", help="Move objects by their velocities: along z in a box.")
    ] = False,
    weights: Annotated[str | None, Option(help="The name of the column of weights.")] = None,
    cross: Annotated[
        Path | None,
        Option(
            "--cross",
            "--sources",
            help="A second sample, or gammat's sources. Only --cross-select applies to it.",
        ),
    ] = None,
    randoms: Annotated[
        Path | None,
        Option(help="Randoms, with positions or ra and dec, for Landy-Szalay in open space."),
    ] = None,
    footprint: Annotated[
        str | None,
        Option(
            help="For wtheta and gammat: draw randoms in ranges like ra=350:20,dec=-10:10 or in a "
            "HEALPix mask. wtheta uses the catalogue's by default."
        ),
    ] = None,
    random_ratio: Annotated[
        float | None,
        Option(
            help=f"Randoms to draw per galaxy: {defaults.RANDOM_RATIO:g}, or fewer for millions."
        ),
    ] = None,
    line_of_sight: Annotated[str | None, Option(help="z in a box, and otherwise midpoint.")] = None,
    halos: _HalosOption = None,
    particles: _ParticlesOption = None,
    mesh: Annotated[
        int | None, Option(help=f"For spectra: nodes per axis, {defaults.MESH_SIZE}.")
    ] = None,
    window: Annotated[
        str | None, Option(help=f"cic, tsc or pcs; by default {defaults.MESH_WINDOW}.")
    ] = None,
    interlace: Annotated[
        bool | None, Option(help="Cancel aliases with a second mesh (the default).")
    ] = None,
    k1: Annotated[
        float | None, Option(help=f"For bispectrum: {defaults.BISPECTRUM_K1} h/Mpc.")
    ] = None,
    k2: Annotated[
        float | None, Option(help=f"For bispectrum: {defaults.BISPECTRUM_K2} h/Mpc.")
    ] = None,
    backend: BackendOption = BackendName.auto,
    overwrite: OverwriteOption = False,
    quiet: QuietOption = False,
    *,
    hints: "Hints",
) -> None:
    """Measure clustering, lensing or abundances, with jackknife errors."""
    from addgals_gpu.io.catalogs.files import format_csv
    from addgals_gpu.pipeline.stats import run_stats
    from addgals_gpu.stats.binning import BinOptions

    table = run_stats(
        statistic.lower(),
        file,
        output,
        selection={
            "mag_r": (mag_bright, mag_limit),
            "halo_mass": (min_mass, max_mass),
            "colour": colour and colour.lower(),
            "central": central,
        },
        bins=BinOptions(_parse_edges(edges), low, high, bins, linear),
        select=select or None,
        cross_select=cross_select or None,
        angle_unit=angle_unit and angle_unit.lower(),
        shear=shear,
        exact=exact,
        footprint=footprint,
        random_ratio=random_ratio,
        pi_max=pi_max,
        mu_bins=mu_bins,
        jackknife=jackknife,
        redshift_space=redshift_space or None,
        weights=weights,
        cross=cross,
        randoms=randoms,
        line_of_sight=line_of_sight and line_of_sight.lower(),
        halos=halos,
        particles=particles,
        mesh=mesh,
        window=window and window.lower(),
        interlace=interlace,
        k1=k1,
        k2=k2,
        backend=backend,
        hints=hints,
        overwrite=overwrite,
    )
    if output is None:
        echo(format_csv(table), nl=False)
    else:
        _log.info("Wrote %s", output)


@with_hints
def report(
    catalog: Annotated[Path, Argument(help="A box, a lightcone with SEDs, or a trained model.")],
    output: Annotated[Path, Option("--output", "-o", help="The page to write.")] = Path(
        "report.html"
    ),
    reference: Annotated[Path | None, Option(help="A catalogue to compare with.")] = None,
    model: Annotated[Path | None, Option(help="The trained model that made the catalogue.")] = None,
    halos: _HalosOption = None,
    reference_halos: Annotated[
        Path | None, Option(help="The halo list of the reference, if it is another.")
    ] = None,
    particles: _ParticlesOption = None,
    observed_wp: Annotated[Path | None, Option(help="A table of w_p by colour.")] = None,
    observed_galaxies: Annotated[
        Path | None, Option(help="A table of real galaxies' r, g, i, z and redshift.")
    ] = None,
    observed_area: Annotated[
        float | None, Option(help="The area of --observed-galaxies, in square degrees.")
    ] = None,
    backend: BackendOption = BackendName.auto,
    overwrite: OverwriteOption = False,
    quiet: QuietOption = False,
    *,
    hints: "Hints",
) -> None:
    """Write a page of validation figures."""
    from addgals_gpu.pipeline.stats import run_report

    run_report(
        catalog,
        output,
        reference=reference,
        model=model,
        reference_halos=reference_halos,
        halos=halos,
        particles=particles,
        observed_wp=observed_wp,
        observed_galaxies=observed_galaxies,
        observed_area=observed_area,
        backend=backend,
        hints=hints,
        overwrite=overwrite,
    )
    _log.info("Wrote %s", output)
