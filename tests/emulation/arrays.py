"""Device arrays that, like CuPy's, never mix silently with host arrays."""

import functools

import numpy as np

from tests.emulation.machine import MACHINE, Device
from tests.emulation.streams import DEFAULT_STREAM, get_current_stream

KEYWORDS = {"axis", "dtype", "keepdims", "out", "copy", "side", "minlength", "weights", "norm"}
"""The keywords that CuPy accepts wherever NumPy does. It lacks `initial`, `where`, `mode`, ..."""

_ARRAY_FIRST = "argsort ascontiguousarray bincount flatnonzero searchsorted sort take".split()
_MAY_RETURN_VIEW = "__getitem__ ascontiguousarray astype ravel reshape transpose view".split()
_INEXACT = [f"__{prefix}{name}__" for name in ("mod", "floordiv") for prefix in ("", "r", "i")]


def _unwrap_arrays(value):
    if isinstance(value, np.ndarray):
        raise TypeError("a host array was mixed with device arrays")
    if isinstance(value, tuple | list):
        return type(value)(map(_unwrap_arrays, value))
    if isinstance(value, DeviceArray) and value.device.id != MACHINE.device:
        raise ValueError(f"an array of device {value.device.id} was used on {MACHINE.device}")
    return value._host if isinstance(value, DeviceArray) else value


def _validate_call(name, args, keywords):
    """Reject a call that NumPy accepts, but that CuPy rejects or computes differently."""
    if unknown := keywords.keys() - KEYWORDS:
        raise TypeError(f"CuPy's {name} has no keyword {unknown.pop()}")
    if name in _ARRAY_FIRST and not isinstance(args[0], np.ndarray):
        raise TypeError(f"CuPy's {name} requires a device array")
    if name == "searchsorted" and not isinstance(args[1], np.ndarray | int | float):
        raise TypeError("CuPy's searchsorted requires a device array or a Python number")
    if name in _INEXACT and np.result_type(*args).kind == "f":
        raise TypeError("CuPy's % and // are not exact for floats")
    if name in ("sort", "argsort"):
        # Thrust sorts into a second buffer, and argsort copies its keys first.
        size = 2 * args[0].nbytes + (name == "argsort") * 16 * args[0].size
        try:
            MACHINE.gpu.allocate(size)
        except MemoryError:
            raise MemoryError("std::bad_alloc") from None  # not the pool's own error
        MACHINE.gpu.free(size)


def _wrap_arrays(value):
    if isinstance(value, tuple):
        return tuple(map(_wrap_arrays, value))
    return DeviceArray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _list_arrays(value):
    if isinstance(value, tuple | list):
        return [array for item in value for array in _list_arrays(item)]
    return [value] if isinstance(value, np.ndarray) else []


def _queue_operation(name, inputs, outputs):
    """Record an array operation on the current stream, unless it only creates a view."""
    if name in _MAY_RETURN_VIEW and outputs and np.may_share_memory(inputs[0], outputs[0]):
        return
    get_current_stream().queue_work(inputs, inputs[:1] if name == "__setitem__" else outputs)


def _wrap_function(name, function):
    def call(*args, **keywords):
        args, keywords = _unwrap_arrays(args), {k: _unwrap_arrays(v) for k, v in keywords.items()}
        _validate_call(name, args, keywords)
        if name in ("__bool__", "__float__", "__int__"):
            MACHINE.downloaded += args[0].nbytes
        with MACHINE.measure_device_time():
            result = function(*args, **keywords)
            wrapped = _wrap_arrays(result)
            _queue_operation(name, _list_arrays([*args, *keywords.values()]), _list_arrays(result))
        return wrapped

    return call


class DeviceArray:
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, host):
        device = MACHINE.register_array(
            host, is_default_stream=get_current_stream() is DEFAULT_STREAM
        )
        self._host, self.device = host, Device(device)

    def __array__(self, *args, **keywords):
        raise TypeError("a device array was converted to a host array implicitly")

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def get(self, *, out=None):
        out = np.empty(self.shape, self.dtype) if out is None else out
        if (out.dtype, out.shape) != (self.dtype, self.shape) or not out.flags.c_contiguous:
            raise TypeError("out must be a contiguous array of equal dtype and shape")
        MACHINE.downloaded += self._host.nbytes
        get_current_stream().queue_work([self._host], [])
        with MACHINE.measure_device_time():
            out[...] = self._host
        return out

    def set(self, arr):
        """Copy `arr` on the current stream; asynchronously, unless that is the default stream."""
        target, stream = _unwrap_arrays(self), get_current_stream()
        if (arr.dtype, arr.shape) != (target.dtype, target.shape) or not target.flags.c_contiguous:
            raise TypeError("set requires contiguous arrays of equal dtype and shape")
        with MACHINE.measure_device_time():
            stream.queue_work([target], [target])
            stream.queue_upload(np.ascontiguousarray(arr))
            target[...] = arr


ATTRIBUTES = "T imag real dtype flags ndim shape size".split()
METHODS = "all any argmin astype conj copy ravel max min reshape sum take transpose view".split()
_BINARY = "add and floordiv lshift mod mul or pow rshift sub truediv xor".split()
_SPECIAL = "abs bool eq float ge getitem gt int invert le lt ne neg setitem".split()
_SPECIAL += [prefix + name for name in _BINARY for prefix in ("", "r", "i")]
for _name in ATTRIBUTES:
    setattr(
        DeviceArray,
        _name,
        property(functools.partial(lambda n, a: _wrap_arrays(getattr(a._host, n)), _name)),
    )
for _name in METHODS + [f"__{name}__" for name in _SPECIAL]:
    setattr(DeviceArray, _name, _wrap_function(_name, getattr(np.ndarray, _name)))
DeviceArray.__len__ = lambda self: len(self._host)


def asarray(array, dtype=None):
    if not isinstance(array, DeviceArray):
        with MACHINE.measure_device_time():
            host = np.array(array, dtype)
        MACHINE.uploaded += host.nbytes
    else:  # CuPy copies from another device
        host = np.array(array._host, dtype, copy=array.device.id != MACHINE.device or None)
    if not host.dtype.isnative or host.dtype.kind not in "biufc":
        raise TypeError(f"device arrays cannot have the dtype {host.dtype}")
    return DeviceArray(host)


def empty(shape, dtype):
    """Return an array of a garbage pattern, so that a read before a write is detected."""
    host = np.empty(shape, dtype)
    with MACHINE.measure_device_time():
        host.view(np.uint8)[...] = 0xA5
    return DeviceArray(host)


FUNCTIONS = {
    name: _wrap_function(name, getattr(np, name))
    for name in """abs add arange arcsinh ascontiguousarray bincount clip concatenate cos cumsum exp
    expm1 flatnonzero floor fmod full isfinite log log10 log1p maximum minimum multiply ones
    searchsorted sin sort sqrt stack take where zeros""".split()
}
FUNCTIONS["argsort"] = _wrap_function("argsort", functools.partial(np.argsort, kind="stable"))
TRANSFORMS = {
    name: _wrap_function(name, getattr(np.fft, name))
    for name in "fft ifft irfft irfftn rfft rfftn".split()
}
