"""Prefetch instructions for kernels that access scattered elements of a large array."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from cpu_fallback.simd import intrinsic


def _define_prefetch(*, is_write: bool) -> Callable[..., None]:
    def prefetch_address(typing: Any, pointer: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            address = builder.bitcast(args[0], ir.IntType(8).as_pointer())
            # The last two flags select all cache levels, and the data cache.
            arguments = [address, *(ir.IntType(32)(flag) for flag in (int(is_write), 3, 1))]
            llvm_type = ir.FunctionType(ir.VoidType(), [value.type for value in arguments])
            function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], llvm_type)
            builder.call(function, arguments)

        return types.void(pointer), emit_code

    return intrinsic(prefetch_address)


prefetch_line = _define_prefetch(is_write=True)
"""Start to load the cache line at a pointer, for writing. An invalid address is ignored."""

prefetch_shared_line = _define_prefetch(is_write=False)
"""Like `prefetch_line`, but for reading, so that other cores retain their copies."""
