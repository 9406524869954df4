"""Spares a plan of many steps its Python, by recording one call and replaying that.

Most of such a plan's time on the host goes into views and into decisions that its key has settled.
A replay only allocates, launches kernels and calls the ops that compute.
"""

import contextvars
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_act.internals import pytorch
from fused_act.ops.plans import Arguments, Plan

Launch = Callable[[Any], None]  # of a kernel, which uses nothing but its tensors' addresses

_ALLOCATIONS = torch.ops.aten.new_empty.default, torch.ops.aten.empty_like.default
_recorder = contextvars.ContextVar["_Recorder | None"]("recorder", default=None)
# A mode saves and restores flags of the whole process, which two threads would leave wrong.
_recording = threading.RLock()


class _Reference(NamedTuple):
    """An input or an earlier step's result, or a view of it."""

    slot: int
    view: tuple[Sequence[int], Sequence[int], int] | None  # its offset is from that tensor's


class _Instruction(NamedTuple):
    function: Callable[..., Any]
    arguments: list[Any]
    keywords: dict[str, Any]
    results: list[int]  # slots, for a tensor or a list of them
    last_uses: list[int]


def _resolved(value: Any, slots: list[Any]) -> Any:
    if type(value) is list:
        return [_resolved(each, slots) for each in value]
    if type(value) is not _Reference:
        return value
    tensor = slots[value.slot]
    if value.view is None:
        return tensor
    shape, strides, offset = value.view
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)


class _Tape(NamedTuple):
    instructions: list[_Instruction]
    outputs: list[_Reference]
    temporaries: int

    def replay(self, tensors: Arguments) -> list[Tensor]:
        slots: list[Any] = [*tensors, *[None] * self.temporaries]
        for function, arguments, keywords, results, last_uses in self.instructions:
            named = {name: _resolved(each, slots) for name, each in keywords.items()}
            result = function(*_resolved(arguments, slots), **named)
            for slot, tensor in zip(results, result if type(result) is list else [result]):
                slots[slot] = tensor
            result = tensor = None
            for slot in last_uses:
                slots[slot] = None
        return [each.detach() for each in _resolved(self.outputs, slots)]


class _Recorder(pytorch.TorchDispatchMode):
    """It knows a tensor by its storage."""

    def __init__(self, inputs: Arguments) -> None:
        super().__init__()
        self._instructions: list[_Instruction] = []
        self._slots = weakref.WeakKeyDictionary[Any, int]()
        self._layouts: list[Any] = []
        self._last_use: dict[int, int] = {}
        self._inputs, self._in_launch, self._is_complete = len(inputs), False, True
        for tensor in inputs:
            self._add(tensor)

    def _add(self, tensor: Tensor | None) -> int:
        slot = len(self._layouts)
        self._layouts.append(None if tensor is None else _layout(tensor))
        if tensor is not None:
            self._slots[tensor.untyped_storage()] = slot
            self._last_use[slot] = len(self._instructions)
        return slot

    def _refer(self, value: Any, by_address: bool = False) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._refer(each, by_address) for each in value]
        if not isinstance(value, Tensor):
            return value
        slot, (*geometry, offset, dtype) = self._slots.get(value.untyped_storage()), _layout(value)
        if slot is None or self._layouts[slot][-1] != dtype:
            self._is_complete = False
            return None
        self._last_use[slot] = len(self._instructions)
        *whole, start, _ = self._layouts[slot]
        is_whole = offset == start and (by_address or geometry == whole)
        return _Reference(slot, None if is_whole else (geometry[0], geometry[1], offset - start))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs := kwargs or {}))
        if self._in_launch:
            return result
        results = result if isinstance(result, (list, tuple)) else [result]
        if not all(isinstance(each, Tensor) for each in results):
            # Python may branch on what it has read from a tensor.
            self._is_complete &= not any(isinstance(each, Tensor) for each in args)
            return result
        new = [each for each in results if each.untyped_storage() not in self._slots]
        if op in _ALLOCATIONS:
            like = {"dtype": result.dtype, "device": result.device}
            op = functools.partial(torch.empty_strided, result.shape, result.stride(), **like)
            args, kwargs = (), {}
        elif not new and not pytorch.writes_an_argument(op):  # a view
            return result
        self._is_complete &= not new or (len(new) == len(results) and type(result) is not tuple)
        keywords = {name: self._refer(each) for name, each in kwargs.items()}
        step = _Instruction(op, self._refer(args), keywords, [*map(self._add, new)], [])
        self._instructions.append(step)
        return result

    def launch(self, run: Launch, tensors: Arguments) -> None:
        self._instructions.append(_Instruction(run, [self._refer(tensors, True)], {}, [], []))
        self._in_launch = True
        run(tensors)
        self._in_launch = False

    def tape(self, outputs: Sequence[Tensor]) -> _Tape | None:
        """None if the plan did something that cannot be replayed."""
        references = self._refer(outputs)
        for slot, position in self._last_use.items():
            if position < len(self._instructions):
                self._instructions[position].last_uses.append(slot)
        temporaries = len(self._layouts) - self._inputs
        return _Tape(self._instructions, references, temporaries) if self._is_complete else None


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def launch(run: Launch, tensors: Arguments) -> None:
    """How a ``ReplayedPlan`` must run its kernels, which no mode sees."""
    if (recorder := _recorder.get()) is None:
        run(tensors)
    else:
        recorder.launch(run, tensors)


class ReplayedPlan:
    """Records the second call, since the first one chooses and compiles the kernels."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._is_warm = plan, False
        self._settled: Plan | None = None

    def __call__(self, tensors: Arguments) -> list[Tensor]:
        if self._settled is not None:
            return self._settled(tensors)
        storages = [each.untyped_storage() for each in tensors if each is not None]
        # The recorder could not tell apart two inputs that share a storage.
        if self._is_warm and len(set(storages)) == len(storages):
            return self._record(tensors)
        outputs, self._is_warm = self._plan(tensors), True
        return outputs

    def _record(self, tensors: Arguments) -> list[Tensor]:
        token = _recorder.set(recorder := _Recorder(tensors))
        try:
            with _recording, recorder:
                outputs = self._plan(tensors)
        finally:
            _recorder.reset(token)
        tape = recorder.tape(outputs)
        self._settled = self._plan if tape is None else tape.replay
        return outputs
