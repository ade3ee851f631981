"""A vector of four float64 lanes for numba, which lives in a register.

Numba's arrays live in memory and its tuples have no arithmetic. Inside compiled code, these vectors
have ``+ - * /`` with vectors and floats, ``abs``, indexing and the functions below. LLVM maps them
onto whatever the processor has.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import lower_builtin, models, register_model, type_callable

Vector = Any

_LANES = ir.VectorType(ir.DoubleType(), 4)


class _VectorType(types.Type):
    pass


_vector = _VectorType("flowkit.Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _LANES)


def _define(function: Callable, result: Any, *kinds: type) -> Callable:
    """Make ``emit(builder, *values)`` the compiled form of ``function`` on these kinds of value."""

    def result_type(*arguments: Any) -> Any:
        fits = len(arguments) == len(kinds) and all(map(isinstance, arguments, kinds))
        return result if fits else None

    # Numba reads the number of arguments from the typer's signature.
    typers: dict[int, Callable] = {
        1: lambda a: result_type(a),
        2: lambda a, b: result_type(a, b),
        4: lambda a, b, c, d: result_type(a, b, c, d),
    }
    type_callable(function)(lambda context: typers[len(kinds)])

    def register(emit: Callable) -> Callable:
        @lower_builtin(function, *kinds)
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = [
                _pointer(context, builder, kind, value) if isinstance(kind, types.Array) else value
                for kind, value in zip(signature.args, arguments, strict=True)
            ]
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.none else value

        return emit

    return register


def _pointer(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(data, _LANES.as_pointer())


def _pack(builder: Any, *numbers: Any) -> Any:
    lanes = ir.Constant(_LANES, ir.Undefined)
    for lane, number in enumerate(numbers):
        lanes = builder.insert_element(lanes, number, ir.IntType(32)(lane))
    return lanes


def _arithmetic(instruction: str) -> Callable:
    def emit(builder: Any, *operands: Any) -> Any:
        a, b = (x if x.type == _LANES else _pack(builder, x, x, x, x) for x in operands)
        return getattr(builder, instruction)(a, b, flags=["contract"])

    return emit


def _llvm(name: str) -> Callable:
    def emit(builder: Any, lanes: Any) -> Any:
        signature = ir.FunctionType(_LANES, [_LANES])
        return builder.call(get_or_insert_function(builder.module, signature, name), [lanes])

    return emit


def vector(a: float, b: float, c: float, d: float) -> Vector:
    """The vector with these lanes."""


def load(array: Any) -> Vector:
    """Read a contiguous float64 array of length 4."""


def store(array: Any, value: Vector) -> None:
    """Write a contiguous float64 array of length 4."""


def sqrt(value: Vector) -> Vector:
    """The square root of each lane, and NaN for a negative one."""


def if_less(a: Vector, b: Vector, then: Vector, otherwise: Vector) -> Vector:
    """``then if a < b else otherwise`` in each lane."""


_V, _F = _VectorType, types.Float
for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _kinds in (_V, _V), (_V, _F), (_F, _V):
        _define(getattr(operator, _name), _vector, *_kinds)(_arithmetic(_instruction))
_define(operator.getitem, types.float64, _V, types.Integer)(ir.IRBuilder.extract_element)
_define(abs, _vector, _V)(_llvm("llvm.fabs.v4f64"))
_define(sqrt, _vector, _V)(_llvm("llvm.sqrt.v4f64"))
_define(vector, _vector, _F, _F, _F, _F)(_pack)
_define(load, _vector, types.Array)(lambda builder, at: builder.load(at, align=8))
_define(store, types.none, types.Array, _V)(lambda builder, at, x: builder.store(x, at, align=8))
_define(if_less, _vector, _V, _V, _V, _V)(
    lambda builder, a, b, then, otherwise: builder.select(
        builder.fcmp_ordered("<", a, b), then, otherwise
    )
)
