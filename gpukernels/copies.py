"""Find the radial layer of each copy of a particle: the launcher of ``copies.cu``."""

import numpy as np

from cpu_fallback.copies import Array, LayerTables
from gpukernels.launch import DeviceArray, import_cupy, launch_kernel


def find_layers(
    position: DeviceArray,
    shifts: DeviceArray,
    anchors: DeviceArray | None,
    rotations: DeviceArray,
    seams: DeviceArray,
    tables: LayerTables,
) -> DeviceArray:
    """Mirror `cpu_fallback.copies.find_layers`, for fewer than 2³² pairs."""
    layers = import_cupy().empty((len(position), len(shifts)), np.uint16)
    sizes = len(tables.intervals) - 1, *tables.directions.shape[1:]
    zones = anchors is not None, position if anchors is None else anchors, rotations, seams
    args = position, shifts, *zones, len(shifts), layers.size, *tables[:-1], *sizes, layers
    launch_kernel("copies.cu", "find_layers", layers.size, *args, real=position.dtype)
    return layers


def sort_into_groups(
    layers: DeviceArray, groups: DeviceArray, group_count: int
) -> tuple[DeviceArray, Array]:
    """Mirror `cpu_fallback.copies.sort_into_groups`, with CuPy's stable radix sort."""
    cupy, labels = import_cupy(), groups[layers]
    indices = cupy.flatnonzero(labels < group_count).astype(np.uint32)
    order = cupy.argsort(labels := labels[indices])
    stops = cupy.searchsorted(labels[order], cupy.arange(1, group_count + 1).astype(np.uint16))
    return indices[order], np.diff(stops.get(), prepend=0)
