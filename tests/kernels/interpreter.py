"""Runs the real Triton kernels on CPU tensors, as compiled for an H100, in Triton's interpreter.

Only the driver is replaced, for the C++ registry too, and the interpreter is given what it lacks:
bfloat16, FP8, libdevice and the PTX instructions of the table of primitives.
"""

import ctypes
import dataclasses
import functools
import operator
import re
import types
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from fused_act.backends import devices, select
from fused_act.backends.triton import driver, overlap
from fused_act.formula.primitives import PRIMITIVES

_ELEMENTS = {"fp16": tl.float16, "bf16": tl.bfloat16, "fp32": tl.float32, "fp64": tl.float64}
_ELEMENTS |= {"i8": tl.int8, "u8": tl.uint8, "i32": tl.int32, "i64": tl.int64}
_FLOAT8 = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_ELEMENTS |= {name: tl.dtype(name) for name in _FLOAT8}
_SCALARS = {
    "i32": (tl.int32, np.int32),
    "i64": (tl.int64, np.int64),
    "fp32": (tl.float32, np.float32),
}


def _flushed(values):
    return np.where(np.abs(values) < 2.0**-126, np.copysign(np.float32(0), values), values)


def _radians(x):
    """The hardware takes an angle in turns, as a float32."""
    return (x * np.float32(0.5 / np.pi)).astype(np.float64) * (2 * np.pi)


_PTX = {
    "rcp.approx.ftz.f32": lambda x: _flushed(1 / _flushed(x)),
    "lg2.approx.ftz.f32": lambda x: np.log2(_flushed(x)),
    "ex2.approx.ftz.f32": lambda x: _flushed(np.exp2(x)),
    "sin.approx.ftz.f32": lambda x: np.sin(_radians(x)),
    "cos.approx.ftz.f32": lambda x: np.cos(_radians(x)),
    "div.rn.f32": np.divide,
    # About 18 bits, as measured on Hopper.
    "tanh.approx.f32": lambda x: ((np.tanh(x).view(np.uint32) + 32) >> 6 << 6).view(np.float32),
}


def _inline_asm(builder, assembly, constraints, operands, *_):
    result = _PTX[assembly.split()[0]](*(x.data for x in operands)).astype(np.float32)
    return types.SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(result, tl.float32))


def _splat(builder, block, scalar):
    """The interpreter takes a comparison of scalars for a float."""
    return interpreter.TensorHandle(np.full(block.shape, scalar.data[0]), scalar.dtype.scalar)


def _to_or_from_bfloat16(otherwise):
    def cast(builder, source, target):
        if source.dtype.scalar == tl.bfloat16:
            data = (source.data.astype(np.uint32) << 16).view(np.float32)
        elif target.scalar == tl.bfloat16:
            data = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        else:
            return otherwise(builder, source, target)
        return interpreter.TensorHandle(data, target.scalar)

    return cast


def _to_float8(builder, source, target, rounding):
    """As cvt.rn.satfinite, or the way back."""
    if dtype := _FLOAT8.get(source.dtype.scalar.name):
        data = torch.tensor(source.data).view(dtype).half().numpy()
        return interpreter.TensorHandle(data, target.scalar)
    dtype = _FLOAT8[target.scalar.name]
    clamped = torch.tensor(source.data).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return interpreter.TensorHandle(clamped.to(dtype).view(torch.uint8).numpy(), target.scalar)


def _dot_in_float32(otherwise):
    def dot(builder, a, b, *rest):
        a, b = (_to_float8(builder, x, tl.float16, None) if x.dtype.is_fp8() else x for x in (a, b))
        return otherwise(builder, *(builder.cast_impl(x, tl.float32) for x in (a, b)), *rest)

    return dot


def _with_index(otherwise):
    """For a loop's bounds, Triton 3.6 takes int() of a 1-d array, which NumPy now refuses."""

    def patch(tensor, scope):
        otherwise(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda x: int(x.handle.data.item()))

    return patch


def _library_function(function):
    def call(*operands):
        dtype = torch.float32 if "nextafter" in function.__name__ else torch.float64
        result = function(*(torch.tensor(x.handle.data).to(dtype) for x in operands)).float()
        widest = max(operands, key=lambda x: len(x.shape))
        return tl.tensor(interpreter.TensorHandle(result.numpy(), tl.float32), widest.type)

    return call


def _argument(declared, value=None):
    """Also checks what the compiler was told, since a false hint is a misaligned access."""
    if isinstance(declared, tuple):
        return tuple(map(_argument, declared, value or [None] * len(declared)))
    if isinstance(declared, driver.Constant):
        return tl.constexpr(declared.value)
    value = declared.value if value is None else value
    assert declared.divisor == 1 or value % declared.divisor == 0, declared
    if declared.type.startswith("*"):
        dtype, storage = tl.pointer_type(_ELEMENTS[declared.type[1:]]), np.uint64
    else:
        dtype, storage = _SCALARS[declared.type]
    return tl.tensor(interpreter.TensorHandle(np.array([value], storage), dtype), dtype)


def _remembering(initialize, key):
    """An __init__ that runs once for each key, and then only copies the attributes."""
    known = {}

    def remember(self, *arguments):
        if (found := key(*arguments)) in known:
            self.__dict__.update(known[found])
        else:
            initialize(self, *arguments)
            known[found] = dict(vars(self))

    return remember


_init_block_type = _remembering(
    tl.block_type.__init__, lambda element, shape: (element.name, *map(operator.index, shape))
)
_init_tensor_like = _remembering(tl.tensor.__init__, lambda handle, type: type.name)


def _init_tensor(self, handle, type):
    _init_tensor_like(self, handle, type)
    self.handle = handle


_numpy_dtypes = {}


def _numpy_dtype(dtype, find=interpreter._get_np_dtype):
    if dtype.name not in _numpy_dtypes:
        _numpy_dtypes[dtype.name] = find(dtype)
    return _numpy_dtypes[dtype.name]


_interpreted = functools.cache(interpreter.InterpretedFunction)


def _spare_work(scope):
    """Most of the interpreter's time would go into building the same few types again."""
    scope.set_attr(tl.block_type, "__init__", _init_block_type)
    scope.set_attr(tl.tensor, "__init__", _init_tensor)
    scope.set_attr(interpreter, "_get_np_dtype", _numpy_dtype)
    # Outside its debug mode, it computes each overflow check and then drops it.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    scope.set_attr(builder, "options", options)


def _launcher(arguments, build, grid, device):
    def launch(sources, targets):
        values = [_argument(*pair) for pair in zip(arguments, (sources, targets))]
        values += [
            argument.value if isinstance(argument, driver.Constant) else _argument(argument)
            for argument in arguments[2:]
        ]
        # This covers tl.core, which Triton's own functions call.
        scope = interpreter._patch_lang(tl.sum.fn)
        try:
            _spare_work(scope)
            with np.errstate(all="ignore"):
                _interpreted(build.kernel.fn)[grid](*values)
        finally:
            scope.restore()

    return launch


_raw_kernels = []  # a handle is a position in this list
# Raised below C++, which takes any failure for the driver's refusal and has Python try again.
swallowed_errors = []


def _raw_kernel(arguments, build, device):
    _raw_kernels.append((arguments, build, device))
    return driver.RawKernel(
        address_of(launch_kernel), len(_raw_kernels) - 1, build.threads, 0, build.overlapped
    )


_Address = ctypes.c_void_p


def address_of(function):
    return ctypes.cast(function, _Address).value


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", _Address),
        ("attributes", _Address),
        ("attribute_count", ctypes.c_uint),
    )


@ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(_LaunchConfig), ctypes.c_size_t, ctypes.POINTER(_Address), _Address
)
def launch_kernel(config, handle, parameters, _extra):
    """cuLaunchKernelEx. Every run-time value is read from `parameters`, as a GPU would."""
    arguments, build, device = _raw_kernels[handle]
    addresses = iter(parameters)

    def read(leaf):
        if isinstance(leaf, driver.Constant):
            return leaf
        kind = ctypes.c_float if leaf.type == "fp32" else ctypes.c_int64
        return dataclasses.replace(leaf, value=kind.from_address(next(addresses)).value)

    try:
        assert (*config[0].block, config[0].attribute_count) == (
            build.threads,
            1,
            1,
            build.overlapped,
        )
        arguments = driver._map(read, arguments)
        pointers = [tuple(leaf.value for leaf in part) for part in arguments[:2]]
        driver.launcher(arguments, build, tuple(config[0].grid), device)(*pointers)
    except BaseException as error:
        swallowed_errors.append(error)
        return 1
    return 0


_refuse = type(launch_kernel)(lambda *_: 201)


def refuse_raw_launches(monkeypatch):
    """Has the driver refuse the registry's launches, on a GPU too."""
    real = driver.raw_kernel
    monkeypatch.setattr(
        driver, "raw_kernel", lambda *each: real(*each)._replace(launch_kernel=address_of(_refuse))
    )


def _call_inner_function(function, *args, **kwargs):
    return _interpreted(function.fn).rewrite()(*args, **kwargs)


def pretend_gpu(monkeypatch, target, launcher):
    """Makes the Triton back end accept CPU tensors, and hand its kernels to `launcher`."""
    real = select.why_unavailable
    monkeypatch.setattr(
        select, "why_unavailable", lambda name, on: None if name == "triton" else real(name, on)
    )
    monkeypatch.setattr(devices, "processors_of", lambda device: 132)
    monkeypatch.setattr(driver, "target_of", lambda device: target)
    monkeypatch.setattr(driver, "launcher", launcher)
    monkeypatch.setattr(driver, "raw_kernel", _raw_kernel)


def install(monkeypatch):
    pretend_gpu(monkeypatch, GPUTarget("cuda", 90, 32), _launcher)
    builder = interpreter.InterpreterBuilder
    monkeypatch.setattr(JITFunction, "__call__", _call_inner_function)
    monkeypatch.setattr(builder, "create_inline_asm", _inline_asm)
    monkeypatch.setattr(builder, "create_splat", _splat)
    monkeypatch.setattr(builder, "cast_impl", _to_or_from_bfloat16(builder.cast_impl))
    monkeypatch.setattr(builder, "create_fp_to_fp", _to_float8)
    monkeypatch.setattr(builder, "create_dot", _dot_in_float32(builder.create_dot))
    patch_tensor = _with_index(interpreter._patch_lang_tensor)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
    for name in ("gdc_wait", "gdc_launch_dependents"):
        monkeypatch.setattr(overlap, name, lambda: None)
    for name, row in PRIMITIVES.items():
        if spelling := re.match(r"libdevice\.(\w+)", row.triton or ""):
            function = row.aten or getattr(torch, name)
            monkeypatch.setattr(libdevice, spelling[1], _library_function(function))


def compile_only(monkeypatch, target, compiler=driver.compile_kernel):
    """From then on, kernels are compiled for that target, or for None not at all. None runs."""
    kernels = {}

    def launcher(arguments, build, grid, device):
        if target and (arguments, build) not in kernels:
            kernels[arguments, build] = compiler(arguments, build, target)
        return lambda *pointers: None

    pretend_gpu(monkeypatch, target or GPUTarget("cuda", 90, 32), launcher)
    monkeypatch.setattr(driver, "raw_kernel", lambda *_: None)
    return kernels.values()


class Deferred(NamedTuple):
    """A ``compiler`` for tests that read only some kernels, since each takes a second or two."""

    arguments: tuple
    build: driver.Build
    target: GPUTarget

    @property
    def name(self):
        named = zip(self.build.kernel.arg_names, self.arguments)
        constants = {name: x.value for name, x in named if isinstance(x, driver.Constant)}
        return self.build.kernel.repr(types.SimpleNamespace(constants=constants))

    def compiled(self):
        return driver.compile_kernel(*self)


def largest_of_each_kind(deferred):
    """Compiles, for each name, tile and pipeline, the kernel that has the most operands."""

    def kind(each):
        leaves = (leaf for _, leaf in driver.leaves(each.arguments))
        sizes = {leaf.value for leaf in leaves if isinstance(leaf, driver.Constant)}
        tile = frozenset(size for size in sizes if type(size) is int and size >= 16)
        return each.name, each.build, each.build.stages and tile

    by_size = sorted(deferred, key=lambda each: len([*driver.leaves(each.arguments)]))
    return [each.compiled() for each in {kind(each): each for each in by_size}.values()]
