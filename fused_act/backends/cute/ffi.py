"""Calls a kernel's host code through TVM FFI's stable C interface, as the registry does.

TVM FFI's Python package can take most of a second to import, so only its library is used.
"""

import ctypes
import functools
import struct
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_int32, c_size_t, c_void_p
from typing import NamedTuple

# A TVMFFIAny is two words: one of these types, and the value.
_INTEGER, _FLOAT, _POINTER = 1, 3, 4
_Value = ctypes.c_int64 * 2
_MESSAGE_OFFSET = 40  # in an error, after the object's header and the error's kind


class FfiKernel(NamedTuple):
    """What the registry needs for that. Its namesake is in csrc_registry/kernel.h."""

    call: int  # the address of TVMFFIFunctionCall
    release: int  # and that of TVMFFIObjectDecRef
    make_array: int  # the handles of two functions, which stay loaded for good
    function: int
    scalars: Sequence[float]


@functools.cache
def _library() -> ctypes.CDLL:
    """It is found by name, since any kernel has loaded it."""
    library = ctypes.CDLL("libtvm_ffi.so")
    library.TVMFFIFunctionCall.argtypes = c_void_p, c_void_p, c_int32, c_void_p
    library.TVMFFIObjectDecRef.argtypes = (c_void_p,)
    return library


def _error() -> RuntimeError:
    _library().TVMFFIErrorMoveFromRaised(ctypes.byref(error := c_void_p()))
    message = ctypes.string_at(*(c_size_t * 2).from_address((error.value or 0) + _MESSAGE_OFFSET))
    _library().TVMFFIObjectDecRef(error)
    return RuntimeError(message.decode(errors="replace"))


def _handle_from(make: Callable[..., int], *arguments: object) -> int:
    if make(*arguments, ctypes.byref(handle := c_void_p())):
        raise _error()
    return handle.value or 0


def function_at(address: int) -> int:
    return _handle_from(_library().TVMFFIFunctionCreate, None, c_void_p(address), None)


@functools.cache
def _array_maker() -> int:
    name = ctypes.create_string_buffer(b"ffi.Array")
    span = _Value(ctypes.addressof(name), len(name.value))
    return _handle_from(_library().TVMFFIFunctionGetGlobal, span)


def kernel_of(function: int, scalars: Sequence[float]) -> FfiKernel:
    entries = _library().TVMFFIFunctionCall, _library().TVMFFIObjectDecRef
    call, release = (ctypes.cast(each, c_void_p).value or 0 for each in entries)
    return FfiKernel(call, release, _array_maker(), function, scalars)


def caller(
    function: int, integers: Sequence[int], scalars: Sequence[float]
) -> Callable[[Sequence[int], int], None]:
    """Returns a function of the addresses and the stream."""
    call, release = _library().TVMFFIFunctionCall, _library().TVMFFIObjectDecRef
    make_array = _array_maker()

    def array_of(kind: int, items: Sequence[float]) -> ctypes.Array[ctypes.c_int64]:
        count, array = len(items), _Value()
        words: list[float] = [kind] * (2 * count)
        words[1::2] = items
        values = struct.pack(("qd" if kind == _FLOAT else "qq") * count, *words)
        if call(make_array, values, count, array):
            raise _error()
        return array

    arrays = array_of(_INTEGER, integers), array_of(_FLOAT, scalars)
    fixed = [word for array in arrays for word in array]

    def run(addresses: Sequence[int], stream: int) -> None:
        kind, handle = array_of(_INTEGER, addresses)[:]
        failed = call(
            function, struct.pack("8q", kind, handle, *fixed, _POINTER, stream), 4, _Value()
        )
        release(handle)
        if failed:
            raise _error()

    for array in arrays:
        weakref.finalize(run, release, array[1]).atexit = False
    return run
