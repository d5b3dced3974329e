"""Vector code that only the kernels over pages need."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from engine_kernels.cpu.vectors import I32, I64, Typed, _constant, _widen, _write

SQUARE = 8


@intrinsic
def as_integers(_: Any, pointer: Any) -> Typed:
    return types.CPointer(types.int32)(pointer), lambda _c, b, _s, args: b.bitcast(
        args[0], I32.as_pointer()
    )


@intrinsic
def transpose(_: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> Typed:
    """Copy SQUARE rows of SQUARE numbers, as float32 columns."""

    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> None:
        def rows_at(pointer: ir.Value, stride: ir.Value) -> list[ir.Value]:
            return [b.gep(pointer, [b.mul(stride, I64(row))]) for row in range(SQUARE)]

        rows = [_widen(b, at, source.dtype, SQUARE) for at in rows_at(*args[:2])]
        for bit in (1, 2, 4):  # Each round swaps one bit of the row with that of the column.
            low = [SQUARE + i - bit if i & bit else i for i in range(SQUARE)]
            picks = _constant(I32, low), _constant(I32, [i + bit for i in low])
            rows = [
                b.shuffle_vector(rows[row & ~bit], rows[row | bit], picks[bool(row & bit)])
                for row in range(SQUARE)
            ]
        for at, row in zip(rows_at(*args[2:]), rows, strict=True):
            _write(b, at, row)

    return types.void(source, types.int64, target, types.int64), emit
