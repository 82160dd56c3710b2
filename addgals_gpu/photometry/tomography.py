"""Tomographic bins of photometric redshift, and the distribution of true redshift in each."""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from addgals_gpu.arrays import convert_units, validate_integer, validate_number
from addgals_gpu.backend import HostArray
from addgals_gpu.catalog import Catalog, Chunk, Label
from addgals_gpu.errors import InputError

MAX_BIN_COUNT = 100

_INTERVALS_PER_REDSHIFT = 100


def parse_bins(bins: Any) -> int | list[float]:
    """Return `bins` as a count or as edges, from a number, a sequence or text like ``0.2,0.6``."""
    bins = convert_units(bins, "bins")
    if isinstance(bins, str):
        bins = re.split(r"[\s,;]+", bins.strip(" []()"))
        if len(bins) == 1:
            bins = int(bins[0]) if bins[0].isdecimal() else bins[0]
    if isinstance(bins, bool | str | dict) or not np.iterable(bins):
        if isinstance(bins, bool) or not isinstance(bins, int | np.integer):
            raise InputError(f"bins must be a count like 4, or edges like 0.2,0.6,1, not {bins!r}")
        return validate_integer(bins, "the count of bins", 1, MAX_BIN_COUNT)
    edges = [validate_number(edge, "each edge of bins") for edge in bins]
    if not 2 <= len(edges) <= MAX_BIN_COUNT + 1:
        raise InputError(f"bins must have 2 to {MAX_BIN_COUNT + 1} edges, not {len(edges)}")
    if edges[0] < 0 or (np.diff(edges) <= 0).any():
        raise InputError(f"the edges of bins must increase from 0 or above, not {edges}")
    return edges


def compute_quantile_edges(estimates: HostArray, bin_count: int, maximum: float) -> list[float]:
    """Return edges that divide `estimates` equally, and enclose every value from 0 to `maximum`."""
    inner_edges = np.quantile(estimates.astype(float), np.arange(1, bin_count) / bin_count)
    return [0.0, *inner_edges.round(5).tolist(), (math.ceil(maximum * 100) + 1) / 100]


def assign_bins(estimates: HostArray, edges: list[float]) -> HostArray:
    """Return i where ``edges[i] <= estimate < edges[i + 1]`` in float32, or -1 without such i."""
    indices = np.searchsorted(np.array(edges, np.float32), estimates, side="right") - 1
    return np.where(indices < len(edges) - 1, indices, -1).astype(np.int16)


def count_true_redshifts(redshift: HostArray, bins: HostArray, bin_count: int) -> HostArray:
    """Return the flat indices and the counts of the occupied cells of (true redshift, bin)."""
    rows = bins >= 0
    intervals = (redshift[rows].astype(float) * _INTERVALS_PER_REDSHIFT).astype(np.int64).clip(0)
    counts = np.bincount(intervals * bin_count + bins[rows])
    return np.stack([np.flatnonzero(counts), counts[counts > 0]])


def create_distribution_table(cell_counts: Iterable[HostArray], bin_count: int) -> Catalog:
    """Return the true n(z) of each bin, from the results of `count_true_redshifts`."""
    counts = np.zeros((1, bin_count), np.int64)
    for cells, values in cell_counts:
        missing_rows = max(int(cells.max(initial=0)) // bin_count + 1 - len(counts), 0)
        counts = np.pad(counts, [(0, missing_rows), (0, 0)])
        counts.reshape(-1)[cells] += values
    edges = np.arange(len(counts) + 1) / _INTERVALS_PER_REDSHIFT
    columns: Chunk = {"z_min": edges[:-1], "z_max": edges[1:], "z": (edges[:-1] + edges[1:]) / 2}
    labels = {
        "z_min": Label("", "Lower edge of the interval of true cosmological redshift"),
        "z_max": Label("", "Its upper edge"),
        "z": Label("", "Its centre"),
    }
    for index in range(bin_count):
        columns[f"count_{index}"] = counts[:, index].copy()
        labels[f"count_{index}"] = Label("", f"Galaxies of tomographic bin {index} in it")
    return Catalog(columns, labels=labels)
