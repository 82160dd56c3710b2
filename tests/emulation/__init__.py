"""An emulator of CuPy, which runs the real CUDA files through the real launchers on the CPU."""

import sys
from types import SimpleNamespace

from tests.emulation import arrays, compiler, streams
from tests.emulation.machine import MACHINE, Device


def _do_nothing():
    pass


class Cupy:
    """The `cupy` module. It has only the names listed here and in `arrays`, all of them CuPy's."""

    __version__ = "emulated"
    ndarray = arrays.DeviceArray
    asarray = staticmethod(arrays.asarray)
    asnumpy = staticmethod(arrays.DeviceArray.get)
    empty = staticmethod(arrays.empty)
    fft = SimpleNamespace(
        **arrays.TRANSFORMS,
        config=SimpleNamespace(
            get_plan_cache=lambda: SimpleNamespace(clear=_do_nothing, set_size=lambda size: None)
        ),
    )
    cuda = SimpleNamespace(
        Device=Device,
        Event=streams.Event,
        Stream=streams.Stream,
        alloc_pinned_memory=streams.PinnedMemoryPointer,
        get_current_stream=streams.get_current_stream,
        nvrtc=SimpleNamespace(getVersion=lambda: (13, 0)),
        runtime=SimpleNamespace(
            driverGetVersion=lambda: 13000,
            runtimeGetVersion=lambda: 13000,
            getDeviceCount=lambda: len(MACHINE.gpus),
            getDeviceProperties=lambda device: {
                "name": b"Emulated GPU",
                "major": 9,
                "minor": 0,
                "totalGlobalMem": MACHINE.gpus[device].capacity,
            },
            memGetInfo=lambda: (MACHINE.gpu.capacity - MACHINE.gpu.reserved, MACHINE.gpu.capacity),
        ),
    )

    def __init__(self, *, descending):
        # The real CuPy loads these on first access, and Hypothesis accesses every module.
        # That must not happen while the emulator replaces CuPy.
        for name in "cupy.testing", "cupyx":
            getattr(sys.modules.get(name), "__file__", None)
        MACHINE.reset()
        streams.reset_streams()
        self._descending = descending
        vars(self).update(arrays.FUNCTIONS)

    def get_default_memory_pool(self):
        return MACHINE.gpu

    def get_default_pinned_memory_pool(self):
        return SimpleNamespace(free_all_blocks=_do_nothing)

    def RawModule(self, *, code, options):
        return compiler.Module(code, options, descending=self._descending)
