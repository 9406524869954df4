"""A program: buffers, kernel launches and calls of ops, for a whole bucket of token counts.

It is written once, for the bucket's first count, with ``Growing`` for each size that follows the
count. Python runs it here, and the C++ registry runs the same instructions in program.h.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fused_act.backends.launches import Growing, Recipe, Resize, Step
from fused_act.backends.operands import Operand

# Up to each limit, so many token counts share a bucket.
BUCKET_WIDTHS = ((16, 1), (1024, 32), (2**63 - 1, 128))

_Slots = list[Any]  # a tensor for each buffer that is alive, and else None


class Run(Protocol):
    def __call__(
        self, inputs: Sequence[Tensor | None], targets: Sequence[Tensor | None] = ()
    ) -> list[Tensor]:
        """Each of the ``targets`` that is given takes the place of a new output."""


def bucket_of(tokens: int) -> int:
    """The first count of the bucket, which is ``Growing`` if there are others. It is then odd, so
    no kernel takes the count for a multiple of anything.
    """
    below = max((limit for limit, _ in BUCKET_WIDTHS if limit < tokens), default=0)
    width = next(width for limit, width in BUCKET_WIDTHS if tokens <= limit)
    last = tokens + -tokens % width
    return tokens if width == 1 else Growing.of(max(below, last - width) + 1, last)


class ByToken(NamedTuple):
    """An operand whose first dimension, the tokens, has the caller's leading dimensions again."""

    operand: Operand


Argument = Operand | ByToken


class SlotView(NamedTuple):
    slot: int
    offset: int  # in elements
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    by_token: bool


class Allocate(NamedTuple):
    view: SlotView
    dtype: torch.dtype


class Launch(NamedTuple):
    step: Step
    places: Sequence[tuple[int, int]]  # for each address, a slot and an offset in bytes


class HostCall(NamedTuple):
    function: Callable[..., Any]  # an op, or any function of tensors
    arguments: Sequence[Any]  # views, lists of views and constants
    keywords: Mapping[str, Any]
    results: Sequence[int]  # the slots that get what it returns


class Free(NamedTuple):
    slot: int


Instruction = Allocate | Launch | HostCall | Free


class Program(NamedTuple):
    """The inputs have the first slots."""

    device: torch.device
    tokens: int
    slots: int
    instructions: Sequence[Instruction]
    outputs: Sequence[SlotView]

    def bind(self, leading: Sequence[int] = ()) -> Run:
        """Returns a function of the inputs, whose tokens have these dimensions."""
        tokens, example = math.prod(leading), int(self.tokens)

        def resize(size: int) -> int:
            return size // example * tokens if isinstance(size, Growing) else size

        binder = _Binder(self.device, leading, None if tokens == example else resize)
        actions = [binder.action(each) for each in self.instructions]
        outputs, count = [binder.getter(view) for view in self.outputs], self.slots

        def run(
            inputs: Sequence[Tensor | None], targets: Sequence[Tensor | None] = ()
        ) -> list[Tensor]:
            slots: _Slots = [None] * count
            slots[: len(inputs)] = inputs
            for view, target in zip(self.outputs, targets):
                slots[view.slot] = target
            for action in actions:
                action(slots)
            return [get(slots) for get in outputs]

        return run


class _Binder(NamedTuple):
    """Turns instructions into functions of the slots, for one token count."""

    device: torch.device
    leading: Sequence[int]
    resize: Resize | None

    def layout(self, view: SlotView) -> tuple[tuple[int, ...], tuple[int, ...]]:
        if not view.by_token:
            return tuple(map(self.resize or int, view.shape)), view.strides
        leading = self.leading
        outer = (view.strides[0] * math.prod(leading[i + 1 :]) for i in range(len(leading)))
        return (*leading, *view.shape[1:]), (*outer, *view.strides[1:])

    def getter(self, value: Any) -> Callable[[_Slots], Any]:
        if isinstance(value, list):
            items = [self.getter(item) for item in value]
            return lambda slots: [get(slots) for get in items]
        if not isinstance(value, SlotView):
            return lambda slots: value
        slot, offset, (shape, strides) = value.slot, value.offset, self.layout(value)

        def get(slots: _Slots) -> Any:
            tensor = slots[slot]
            if not offset and tensor.shape == shape and tensor.stride() == strides:
                return tensor
            # Detached, since callers could not update an output in place if it were a view.
            return tensor.as_strided(shape, strides, tensor.storage_offset() + offset).detach()

        return get

    def action(self, instruction: Instruction) -> Callable[[_Slots], None]:
        if isinstance(instruction, Free):
            return lambda slots: slots.__setitem__(instruction.slot, None)
        if isinstance(instruction, Launch):
            return self._launch(*instruction)
        if isinstance(instruction, HostCall):
            return self._call(instruction)
        (view, dtype), device = instruction, self.device
        new = functools.partial(torch.empty_strided, *self.layout(view), dtype=dtype, device=device)

        def allocate(slots: _Slots) -> None:
            if slots[view.slot] is None:
                slots[view.slot] = new()

        return allocate

    def _launch(self, step: Step, places: Sequence[tuple[int, int]]) -> Callable[[_Slots], None]:
        launcher = step.resized(self.resize) if self.resize and step.resized else step.launcher
        sources = len(step.sources)

        def launch(slots: _Slots) -> None:
            addresses = tuple([slots[slot].data_ptr() + offset for slot, offset in places])
            launcher(addresses[:sources], addresses[sources:])

        return launch

    def _call(self, call: HostCall) -> Callable[[_Slots], None]:
        arguments = self.getter(list(call.arguments))
        keywords = [(name, self.getter(value)) for name, value in call.keywords.items()]

        def run(slots: _Slots) -> None:
            found = call.function(*arguments(slots), **{key: get(slots) for key, get in keywords})
            for i, slot in enumerate(call.results):
                result, target = found if isinstance(found, Tensor) else found[i], slots[slot]
                if target is None:
                    slots[slot] = result.contiguous()
                else:
                    target.copy_(result.reshape(target.shape))

        return run


class ProgramWriter:
    """A buffer is allocated at its first use, or a call returns it. Its last use frees it."""

    def __init__(self, device: torch.device, tokens: int, inputs: Sequence[Hashable]) -> None:
        self.device, self._tokens, self._inputs = device, tokens, len(inputs)
        self._slots = {name: slot for slot, name in enumerate(inputs)}
        self._buffers: dict[int, Allocate] = {}
        self._steps: list[Launch | HostCall] = []
        self._fills: dict[int, Callable[[], None]] = {}

    def new(self, shape: Sequence[int], dtype: torch.dtype, name: str | None = None) -> Operand:
        """A dense buffer. It needs a ``name`` only if kernels look for it under one."""
        slot = self._inputs + len(self._buffers)
        operand = Operand.dense(name or f"buffer {slot}", shape, dtype)
        self._slots[operand.name] = slot
        self._buffers[slot] = Allocate(self._view(operand), dtype)
        return operand

    def launch(self, recipe: Recipe, operands: Mapping[Hashable, Operand] | None = None) -> None:
        """``operands`` are for a recipe that has names of its own for them."""
        own = dict(operands or {})
        own |= {name: self.new([n], torch.float32) for name, n in recipe.scratch.items()}

        def locate(name: Hashable, offset: int) -> tuple[int, int]:
            name, start = own[name].place if name in own else (name, 0)
            return self._slots[name], start + offset

        for step in recipe.steps:
            places = itertools.starmap(locate, (*step.sources, *step.targets))
            self._append(Launch(step, list(places)))

    def call(
        self,
        function: Callable[..., Any],
        /,
        *arguments: Any,
        returns: Sequence[Operand] = (),
        **keywords: Any,
    ) -> None:
        """The tensors that the function returns become the new buffers in ``returns``."""
        named = {name: self._argument(value) for name, value in keywords.items()}
        results = [self._slots[each.name] for each in returns]
        self._append(HostCall(function, self._argument(list(arguments)), named, results))

    def on_demand(self, fill: Callable[[], None], *buffers: Operand) -> None:
        """``fill`` writes the steps that make these buffers, just before any step uses one."""
        self._fills |= {self._slots[each.name]: fill for each in buffers}

    def _append(self, step: Launch | HostCall) -> None:
        self._demand(step)
        self._steps.append(step)

    def _demand(self, user: Any) -> None:
        for slot in _slots_of(user):
            if fill := self._fills.get(slot):
                self._fills = {key: each for key, each in self._fills.items() if each is not fill}
                fill()

    def result_of(
        self, like: Operand, function: Callable[..., Any], /, *arguments: Any, **keywords: Any
    ) -> Operand:
        """For a function that returns one tensor, with the shape and dtype of ``like``."""
        result = self.new(like.shape, like.dtype)
        self.call(function, *arguments, returns=[result], **keywords)
        return result

    def converted(self, operand: Operand, dtype: torch.dtype) -> Operand:
        if operand.dtype == dtype:
            return operand
        like = operand._replace(dtype=dtype)
        return self.result_of(like, torch.ops.aten._to_copy.default, operand, dtype=dtype)

    def copy_of(self, operand: Operand) -> Operand:
        copy = self.new(operand.shape, operand.dtype)
        self.call(torch.ops.aten.copy_.default, copy, operand)
        return copy

    def dense(self, operand: Operand) -> Operand:
        return operand if operand.is_contiguous and operand.aligned else self.copy_of(operand)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Operand:
        self.call(torch.ops.aten.zero_.default, zeros := self.new(shape, dtype))
        return zeros

    @contextlib.contextmanager
    def at_the_start(self) -> Iterator[None]:
        later, self._steps = self._steps, []
        yield
        self._steps += later

    def finish(self, outputs: Sequence[Argument]) -> Program:
        """Each output must be all of a buffer, in any shape and order of dimensions."""
        self._demand(views := [self._view(each) for each in outputs])
        # An output is allocated as the caller will see it, which spares a view.
        pending = self._buffers | {v.slot: self._buffers[v.slot]._replace(view=v) for v in views}
        uses = [list(_slots_of(step)) for step in self._steps]
        last_use = {slot: i for i, slots in enumerate(uses) for slot in slots}
        temporaries = self._buffers.keys() - {view.slot for view in views}
        instructions: list[Instruction] = []
        for i, (step, slots) in enumerate(zip(self._steps, uses)):
            for slot in step.results if isinstance(step, HostCall) else ():
                del pending[slot]
            instructions += [pending.pop(slot) for slot in slots if slot in pending]
            instructions.append(step)
            instructions += [Free(s) for s in temporaries.intersection(slots) if last_use[s] == i]
        instructions += [pending[view.slot] for view in views if view.slot in pending]  # empty ones
        slots_needed = self._inputs + len(self._buffers)
        return Program(self.device, self._tokens, slots_needed, instructions, views)

    def _view(self, argument: Argument) -> SlotView:
        operand = argument.operand if isinstance(argument, ByToken) else argument
        slot, offset = self._slots[operand.name], operand.offset // operand.dtype.itemsize
        return SlotView(slot, offset, operand.shape, operand.strides, isinstance(argument, ByToken))

    def _argument(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._argument(item) for item in value]
        return self._view(value) if isinstance(value, (Operand, ByToken)) else value


def _slots_of(value: Any) -> Iterator[int]:
    if isinstance(value, Launch):
        yield from (slot for slot, _ in value.places)
    elif isinstance(value, HostCall):
        yield from _slots_of([*value.arguments, *value.keywords.values()])
        yield from value.results
    elif isinstance(value, SlotView):
        yield value.slot
    elif isinstance(value, list):
        for item in value:
            yield from _slots_of(item)


def runner_of(recipe: Recipe, names: Sequence[Hashable], device: torch.device) -> Run:
    """Runs the recipe at its own sizes, on tensors in the order of the names."""
    writer = ProgramWriter(device, 1, names)
    writer.launch(recipe)
    return writer.finish([]).bind()
