"""Time w(θ), γ_t and ξ± against TreeCorr without its approximations, and on a large survey."""

import argparse
import logging
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

import addgals_gpu as ag
from addgals_gpu import defaults, stats
from addgals_gpu.backend import HostArray
from addgals_gpu.stats.binning import compute_angle_edges
from bench.tools import format_ratio, is_installed, select_size, start_table

_BIN_COUNT = 15


def draw_sample(row_count: int, side: float, *, is_clustered: bool, seed: int) -> ag.Catalog:
    """Draw points in a field of `side` degrees across RA = 0, with noisy and coherent shears."""
    generator = np.random.default_rng(seed)
    unit = generator.random((2, row_count))
    if is_clustered:  # half of the points lie in groups with power-law richness, up to 6′ wide
        groups = np.random.default_rng(0)
        richness = np.minimum(groups.pareto(1, int(30 * side**2) + 1) + 1, 300)
        hosts = generator.choice(len(richness), row_count // 2, p=richness / richness.sum())
        scales = 0.007 / side * np.cbrt(richness[hosts]) * generator.random(len(hosts))
        offsets = scales * generator.normal(size=(2, len(hosts)))
        unit[:, : len(hosts)] = (groups.random((2, len(richness)))[:, hosts] + offsets) % 1
    ra = (unit[0] - 0.5) * side % 360
    dec = np.degrees(np.arcsin((2 * unit[1] - 1) * np.sin(np.radians(side / 2))))
    gamma1, gamma2 = generator.normal(0.01, 0.25, (2, row_count))
    return ag.Catalog({"ra": ra, "dec": dec, "gamma1": gamma1, "gamma2": gamma2})


def _measure_ours(
    name: str, first: ag.Catalog, second: ag.Catalog, edges: HostArray, **options: Any
) -> Any:
    if name == "w(θ)":
        return stats.angular_correlation(first, edges, randoms=second, **options).w
    if name == "γ_t":
        return stats.tangential_shear(first, second, edges, **options).gamma_t
    return stats.shear_correlation(second, edges, **options).xi_minus


def _measure_treecorr(
    name: str, first: ag.Catalog, second: ag.Catalog, edges: HostArray
) -> HostArray:
    """Measure without patches and by chord length, which are TreeCorr's fastest settings."""
    import treecorr

    def convert_sample(sample: ag.Catalog, has_shear: bool) -> Any:
        shears = {"g1": sample["gamma1"], "g2": sample["gamma2"]} if has_shear else {}
        return treecorr.Catalog(
            ra=sample["ra"], dec=sample["dec"], ra_units="deg", dec_units="deg", **shears
        )

    def correlate_samples(kind: Any, *samples: Any) -> Any:
        low, high = np.radians(edges[[0, -1]])
        correlation = kind(
            min_sep=2 * np.sin(low / 2),
            max_sep=2 * np.sin(high / 2),
            nbins=len(edges) - 1,
            bin_slop=0,
            angle_slop=0,
        )
        correlation.process(*samples, num_threads=numba.get_num_threads())
        return correlation

    other = convert_sample(second, name != "w(θ)")
    if name == "ξ±":
        return correlate_samples(treecorr.GGCorrelation, other).xim
    data = convert_sample(first, False)
    if name == "γ_t":
        return correlate_samples(treecorr.NGCorrelation, data, other).xi
    dd, dr, rr = (
        correlate_samples(treecorr.NNCorrelation, *s) for s in ([data], [data, other], [other])
    )
    return dd.calculateXi(rr=rr, dr=dr)[0]


def _time_once(
    clock: Callable[[], float], function: Callable[..., Any], *args: Any, **keywords: Any
) -> tuple[float, Any]:
    start, result = clock(), function(*args, **keywords)
    return clock() - start, result


def compare_with_treecorr(scale: float, backend: str, clock: Callable[[], float]) -> None:
    """Print exact measurements of small and large, uniform and clustered samples."""
    region_count = select_size(defaults.JACKKNIFE_REGIONS, tiny=2)
    headings = "statistic", "points", "rows", "to", "ours, s", f"with {region_count} regions, s"
    add_row = start_table("Angular statistics", [*headings, "TreeCorr", "largest difference"])
    has_peer = is_installed("treecorr")
    for rows, side, max_angle in (3000, 2, 1), (30_000, 5, 1), (300_000, 20, 0.15):
        row_count = max(round(rows * scale), 200)
        low, high = 2 * np.sin(np.radians([max_angle / 30, max_angle]) / 2)
        chords = np.geomspace(low, high, _BIN_COUNT + 1)
        edges = np.degrees(2 * np.arcsin(chords / 2))
        for is_clustered in False, True:
            for name in "w(θ)", "γ_t", "ξ±":
                first = draw_sample(row_count // 3, side, is_clustered=is_clustered, seed=1)
                second = draw_sample(
                    row_count, side, is_clustered=is_clustered and name != "w(θ)", seed=2
                )
                arguments, options = (
                    (name, first, second, edges),
                    {"exact": True, "backend": backend},
                )
                _measure_ours(
                    name, first[:99], second[:99], np.array([0, 90]), **options
                )  # loads the kernels
                seconds, result = _time_once(clock, _measure_ours, *arguments, **options)
                error_seconds, _ = _time_once(
                    clock, _measure_ours, *arguments, **options, jackknife=region_count
                )
                peer_seconds, difference = None, ""
                if has_peer:
                    _measure_treecorr(name, first[:99], second[:99], edges)
                    peer_seconds, expected = _time_once(clock, _measure_treecorr, *arguments)
                    difference = (
                        f"{np.nanmax(abs(result.value - expected)) / np.nanmax(abs(expected)):.0e}"
                    )
                labels = (
                    name,
                    "clustered" if is_clustered else "uniform",
                    f"{row_count:,}",
                    f"{max_angle}°",
                )
                add_row(
                    *labels, seconds, error_seconds, format_ratio(peer_seconds, seconds), difference
                )


def compare_pixels(scale: float, backend: str) -> None:
    """Print how far sums over pixels lie from exact ones."""
    add_row = start_table("Pixels", ["statistic", "rms difference / error", "largest"])
    row_count, edges = max(round(30_000 * scale), 200), np.geomspace(0.3, 1, 7)
    for name in "w(θ)", "γ_t", "ξ±":
        first = draw_sample(row_count // 3, 2, is_clustered=True, seed=1)
        second = draw_sample(row_count, 2, is_clustered=name != "w(θ)", seed=2)
        exact, pixelised = (
            _measure_ours(name, first, second, edges, exact=flag, jackknife=16, backend=backend)
            for flag in (True, False)
        )
        deviations = abs(pixelised.value - exact.value) / exact.error
        add_row(name, float(np.sqrt(np.mean(deviations**2))), float(deviations.max()))


def time_survey(row_count: int, backend: str, clock: Callable[[], float]) -> None:
    """Print the seconds of the command's default options, on a survey of 200 deg²."""
    add_row = start_table(f"Default options, {row_count:,} galaxies", ["statistic", "seconds"])
    sample = draw_sample(row_count, 14, is_clustered=True, seed=1)
    footprint, edges = ag.parse_footprint("ra=353:7,dec=-7:7"), compute_angle_edges(sample)
    for name, first, second in (
        ("w(θ)", sample, footprint),
        ("γ_t", sample[::10], sample),
        ("ξ±", sample, sample),
    ):
        options = {"jackknife": defaults.JACKKNIFE_REGIONS, "backend": backend}
        add_row(name, _time_once(clock, _measure_ours, name, first, second, edges, **options)[0])


def main() -> None:
    """Run the comparison, and with ``--survey`` the large survey instead."""
    parser = argparse.ArgumentParser("python -m bench.angular", description=__doc__)
    parser.add_argument(
        "--scale", type=float, default=select_size(1, tiny=1e-4), help="of the rows"
    )
    parser.add_argument("--survey", type=float, metavar="ROWS", help="such as 3e6")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--cpu-time", action="store_true", help="instead of wall time")
    arguments = parser.parse_args()
    logging.getLogger("addgals_gpu").setLevel(logging.ERROR)
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    if arguments.survey:
        time_survey(int(arguments.survey), arguments.backend, clock)
    else:
        compare_with_treecorr(arguments.scale, arguments.backend, clock)
        compare_pixels(arguments.scale, arguments.backend)


if __name__ == "__main__":
    main()
