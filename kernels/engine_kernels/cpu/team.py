"""Running a list of kernel launches on several threads, without returning to Python.

A launch is a row of integers: a function, a number of items and the operands. Threads take items
from a shared counter, and none starts on a launch before all items of the last are done. Nothing
waits for a thread that holds no item, so one that the system has displaced costs little.
"""

import ctypes
import functools
import platform
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from engine_kernels.cpu.compiler import Pointer, compile_function, compile_kernel
from engine_kernels.cpu.vectors import F32, I32, I64, Typed

Operand = Tensor | int | float

_INTEGERS, _FLOATS = 20, 2
_LAUNCH = struct.Struct(f"qq{_INTEGERS}q{_FLOATS}f")
_WORDS = _LAUNCH.size // 8
_TAKEN, _DONE = 0, 16  # the two counters lie in different cache lines
_SPINS_BEFORE_YIELD = 2000


def encode(kernel: Callable[..., None], items: int, operands: tuple[Operand, ...]) -> bytes:
    """The launch that calls `kernel(item, *operands)` for each item."""
    kinds: tuple[Any, ...] = tuple(o.dtype if isinstance(o, Tensor) else type(o) for o in operands)
    integers = [o.data_ptr() if isinstance(o, Tensor) else o for o in operands]
    floats = [o for o in integers if type(o) is float]
    integers = [o for o in integers if type(o) is not float]
    integers += [0] * (_INTEGERS - len(integers))
    floats += [0.0] * (_FLOATS - len(floats))
    return _LAUNCH.pack(compile_kernel(kernel, kinds).address, items, *integers, *floats)


class Team:
    """The calling thread and `threads - 1` others."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._others = ThreadPoolExecutor(max(threads - 1, 1), "kvtier-kernels")

    def run(self, launches: bytes) -> None:
        # Each thread keeps both buffers alive, so one that starts late finds nothing left to do.
        job = _worker(), launches, len(launches) // _LAUNCH.size, np.zeros(2 * _DONE, np.int64)
        for _ in range(self.threads - 1):
            self._others.submit(_join, *job)
        _join(*job)


def _join(worker: Any, launches: bytes, count: int, counters: np.ndarray) -> None:
    worker(launches, count, counters.ctypes.data)


@functools.cache
def _worker() -> Any:
    words = types.CPointer(types.int64)
    compiled = compile_function(_work, types.void(words, types.int64, words))
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p)
    worker: Any = prototype(compiled.address)  # ctypes releases the GIL for the call
    worker.owner = compiled
    return worker


def _work(launches: Pointer, count: int, counters: Pointer) -> None:
    first = 0
    item = _increment(counters + _TAKEN)
    for index in range(count):
        launch = launches + index * _WORDS
        while item < first + launch[1]:
            _call(launch, item - first)
            _increment(counters + _DONE)
            item = _increment(counters + _TAKEN)
        first += launch[1]
        spins = 0
        while _observe(counters + _DONE) < first:
            spins += 1
            if spins < _SPINS_BEFORE_YIELD:
                _pause()
            else:
                _yield_core()


@intrinsic
def _call(_: Any, launch: Any, item: Any) -> Typed:
    """Call a launch's function.

    On x86-64 and AArch64, integers and floats are passed apart and spare arguments are ignored,
    so one shape of call fits every kernel.
    """

    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> None:
        words = [b.gep(args[0], [I64(index)]) for index in range(_WORDS)]
        floats = b.bitcast(words[2 + _INTEGERS], F32.as_pointer())
        values = [args[1], *(b.load(word) for word in words[2 : 2 + _INTEGERS])]
        values += [b.load(b.gep(floats, [I64(index)])) for index in range(_FLOATS)]
        signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        b.call(b.inttoptr(b.load(words[0]), signature.as_pointer()), values)

    return types.void(launch, types.int64), emit


@intrinsic
def _increment(_: Any, counter: Any) -> Typed:
    return types.int64(counter), lambda _c, b, _s, a: b.atomic_rmw("add", a[0], I64(1), "acq_rel")


@intrinsic
def _observe(_: Any, counter: Any) -> Typed:
    return types.int64(counter), lambda _c, b, _s, args: b.load_atomic(args[0], "acquire", 8)


def _procedure(name: str, *constants: ir.Constant) -> Any:
    def emit(_context: Any, b: ir.IRBuilder, *_rest: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [constant.type for constant in constants])
        b.call(cgutils.get_or_insert_function(b.module, signature, name), constants)

    return intrinsic(lambda _: (types.void(), emit))


_ON_X86 = platform.machine() == "x86_64"
_pause = _procedure("llvm.x86.sse2.pause") if _ON_X86 else _procedure("llvm.aarch64.hint", I32(1))
_yield_core = _procedure("sched_yield")
