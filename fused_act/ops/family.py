"""What every op has in common: its registration, the autograd decision, and its cache of plans.

A subclass says how a call is checked, planned and differentiated. Its methods take the op's tensors
as one flat sequence and its keyword arguments as a mapping, and return a list of tensors.
"""

import abc
import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from fused_act.backends import select
from fused_act.backends.problems import PointwiseProblem, QuantizeProblem
from fused_act.internals import pytorch
from fused_act.internals.dynamo import hidden_from_dynamo
from fused_act.internals.pytorch import KeySet, OpOverload
from fused_act.ops import autocast, plans
from fused_act.ops.checks import any_dtensor, check_strided, given, needs_gradient
from fused_act.ops.plans import Arguments, Options, Plan, settle, settle_and_guard

# Runs the call below autograd, through any modes, transforms and tensor subclasses.
Redispatch = Callable[[], list[Tensor]]
Returned = Tensor | list[Tensor] | tuple[Tensor, ...]  # as a schema has it


class Call(Protocol):
    """A call that has passed its checks. The real and the fake kernel share it."""

    @property
    def problem(self) -> PointwiseProblem | QuantizeProblem: ...

    def allocate(self) -> list[Tensor]: ...


_CallT = TypeVar("_CallT", bound=Call)


class LibraryOp(abc.ABC, Generic[_CallT]):
    """An op of torch.library, with a kernel for each key of the dispatcher that needs one."""

    # Transforms and DTensor have rules for matmuls, so they get the composite form of such an op.
    has_matmul = False

    @abc.abstractmethod
    def describe(self, tensors: Arguments, options: Options) -> _CallT:
        """Checks a call. The tensors may be fake, and their sizes symbolic."""

    @abc.abstractmethod
    def make_plan(self, tensors: Arguments, options: Options) -> Plan:
        """Checks a call, and chooses and compiles the kernel for all with the same ``plan_key``."""

    @abc.abstractmethod
    def composite(self, tensors: Arguments, options: Options) -> list[Tensor]:
        """Computes the outputs with other ops, which autograd and torch.func understand."""

    def record(
        self, tensors: Arguments, options: Options, redispatch: Redispatch | None
    ) -> list[Tensor]:
        """Runs a call that needs a gradient. Without ``redispatch``, it may call ``run``."""
        return self.composite(tensors, options)

    def transform(
        self, tensors: Arguments, options: Options, redispatch: Redispatch
    ) -> list[Tensor]:
        """Runs a call in forward mode, or under a transform of torch.func."""
        return self.composite(tensors, options)

    def watched(self, tensors: Arguments, options: Options, redispatch: Redispatch) -> list[Tensor]:
        """Runs a call without gradients that a mode or a tensor subclass will see."""
        return redispatch()

    def vmap(self, batched: Arguments, options: Options) -> list[Tensor]:
        """Every tensor has the batch as its first dimension. This default loops over it."""
        size = len(given(*batched)[0])
        # An empty batch needs a sample too, which gives the outputs their shapes.
        batched = [t if t is None or size else t.new_zeros(1, *t.shape[1:]) for t in batched]
        samples = zip(*(itertools.repeat(None) if t is None else t.unbind() for t in batched))
        outputs = zip(*(self.dispatch(each, options) for each in samples))
        return [torch.stack(each)[:size] for each in outputs]

    def follows_autocast(self, key: str) -> bool:
        return False

    def autocast(self, tensors: Arguments, options: Options, device_type: str) -> list[Tensor]:
        """Runs a call under autocast, which the op follows."""
        with pytorch.without_autocast():
            return self.dispatch(tensors, options)

    def flatten(self, arguments: Sequence[Any]) -> Arguments:
        """Turns the schema's positional arguments into the tensors that the methods take."""
        return arguments

    def dispatch(self, tensors: Arguments, options: Options) -> list[Tensor]:
        """Calls the op through PyTorch's dispatcher."""
        return as_list(self.overloads[0](*tensors, **options))

    def run(self, tensors: Arguments, options: Options) -> list[Tensor]:
        """Runs a call below autograd, on strided tensors and with settled options."""
        key, cache = plans.plan_key(tensors, options), self._plans
        return (cache.get(key) or cache.add(key, self.make_plan(tensors, options)))(tensors)

    def register(self, namespace: str, *schemas: str) -> None:
        self._plans = plans.PlanCache[Plan]()
        self.library = library = torch.library.Library(namespace, "FRAGMENT")
        self.overloads = [pytorch.define(library, schema) for schema in schemas]
        self.name = schemas[0].partition("(")[0]
        # Turns a list of outputs into what the schema returns.
        forms: dict[str, Callable[[list[Any]], Returned]] = {"]": list, ")": tuple}
        self.returned = forms.get(schemas[0][-1], operator.itemgetter(0))

        for op in self.overloads:
            library.impl(op, self._device_kernel, "CompositeExplicitAutograd")
            library.impl(op, partial(self._autograd_kernel, op), "Autograd", with_keyset=True)
            torch.library.register_fake(op, self._fake_kernel, lib=library)
            # The older vmap, behind autograd.grad(is_grads_batched=True), cannot loop over a list.
            if self.has_matmul or self.returned is list:
                library.impl(op, self.composite_kernel, "Batched")
            if self.has_matmul:
                library.impl(op, self.composite_kernel, "FuncTorchBatched")
            else:
                torch.library.register_vmap(op, self._vmap_kernel, lib=library)
            for device_type, key in autocast.KEYS.items():
                if self.follows_autocast(key):
                    library.impl(op, partial(self._autocast_kernel, device_type), key)
        _registered[namespace, self.name] = self
        for connect in tuple(_integrations):  # one may import what adds another
            connect(self)

    @hidden_from_dynamo
    def _autograd_kernel(
        self, op: OpOverload, keyset: KeySet, /, *arguments: Any, **options: Any
    ) -> Returned:
        tensors = self.flatten(arguments)
        # With no mode, subclass or transform below, this skips a second trip into Python.
        if pytorch.is_plain(keyset) and not pytorch.has_tangent(tensors):
            if needs_gradient(tensors):
                return self.returned(self.record(tensors, settle(options), None))
            return self.returned(self.run(tensors, settle(options)))

        def redispatch() -> list[Tensor]:
            return as_list(pytorch.below_autograd(op, keyset, *arguments, **options))

        settle_and_guard(options)
        pytorch.notice_compiled_forward_mode()
        if pytorch.transforms_active() or pytorch.has_tangent(tensors):
            outputs = self.transform(tensors, options, redispatch)
        elif self.has_matmul and any_dtensor(tensors):
            outputs = self.composite(tensors, options)
        elif needs_gradient(tensors):
            outputs = self.record(tensors, options, redispatch)
        else:
            outputs = self.watched(tensors, options, redispatch)
        return self.returned(outputs)

    @hidden_from_dynamo
    def _device_kernel(self, /, *arguments: Any, **options: Any) -> Returned:
        tensors = self.flatten(arguments)
        check_strided(self.name, *tensors)
        return self.returned(self.run(tensors, settle(options)))

    def _fake_kernel(self, /, *arguments: Any, **options: Any) -> Returned:
        call = self.describe(self.flatten(arguments), settle_and_guard(options))
        select.check_request(options["backend"], call.problem)
        plans.note_traced(call.problem.pointwise.math.variant)
        return self.returned(call.allocate())

    @hidden_from_dynamo
    def composite_kernel(self, /, *arguments: Any, **options: Any) -> Returned:
        return self.returned(self.composite(self.flatten(arguments), settle_and_guard(options)))

    def _vmap_kernel(self, info: Any, dims: Any, /, *arguments: Any, **options: Any) -> object:
        size = info.batch_size
        batched = [
            t if t is None else t.expand(size, *t.shape) if dim is None else t.movedim(dim, 0)
            for t, dim in zip(self.flatten(arguments), list[Any](self.flatten(dims)))
        ]
        outputs = self.vmap(batched, options)
        return self.returned(outputs), self.returned([0] * len(outputs))

    @hidden_from_dynamo
    def _autocast_kernel(self, device_type: str, /, *arguments: Any, **options: Any) -> Returned:
        return self.returned(self.autocast(self.flatten(arguments), options, device_type))


def with_learnable(tensors: str) -> str:
    """A schema's tensors, and then the activation's. None before a list can have a default."""
    return f"{tensors.replace('=None', '')}, Tensor[] learnable"


def as_list(result: Returned) -> list[Tensor]:
    return list(result) if isinstance(result, (list, tuple)) else [result]


_registered: dict[tuple[str, str], LibraryOp[Any]] = {}
_integrations: list[Callable[[LibraryOp[Any]], object]] = []


def for_every_op(connect: Callable[[LibraryOp[Any]], object]) -> None:
    """Calls ``connect`` with each op that is registered, now or later."""
    _integrations.append(connect)
    for op in tuple(_registered.values()):
        connect(op)
