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
from fused_act.backends.problems import PointwiseProblem, QuantizeProblem, Tensors
from fused_act.internals import pytorch
from fused_act.internals.pytorch import KeySet, OpOverload, hidden_from_dynamo
from fused_act.ops import autocast, plans
from fused_act.ops.checks import any_dtensor, check_strided, needs_gradient
from fused_act.ops.plans import Arguments, Options, Plan, settle, settle_and_guard

# Runs the call below autograd, through any modes, transforms and tensor subclasses.
Redispatch = Callable[[], list[Tensor]]


class Call(Protocol):
    """A call that has passed its checks. The real and the fake kernel share it."""

    @property
    def problem(self) -> PointwiseProblem | QuantizeProblem: ...

    def allocate(self) -> list[Tensor]: ...


_CallT = TypeVar("_CallT", bound=Call)


class LibraryOp(abc.ABC, Generic[_CallT]):
    """An op of torch.library, with a kernel for each key of the dispatcher that needs one."""

    # Transforms and DTensor have rules for matmuls, so they get the composite form of an op that
    # has one. So does a selective checkpoint that does not save the op, if that form is as fast.
    has_matmul = matmuls_may_be_saved = False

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

    def vmap(self, batched: Arguments, options: Options) -> list[Tensor]:
        """Every tensor has the batch as its first dimension. This default loops over it."""
        samples = zip(*(itertools.repeat(None) if t is None else t.unbind() for t in batched))
        return list(map(torch.stack, zip(*(self.dispatch(each, options) for each in samples))))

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
        forms: dict[str, Callable[[list[Any]], Any]] = {"]": list, ")": tuple}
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
        for connect in _integrations:
            connect(self)

    @hidden_from_dynamo
    def _autograd_kernel(
        self, op: OpOverload, keyset: KeySet, /, *arguments: Any, **options: Any
    ) -> Any:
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
        elif self.matmuls_may_be_saved and pytorch.checkpoint_policy_skips(
            op, *arguments, **options
        ):
            outputs = self.composite(tensors, options)
        else:
            outputs = redispatch()
        return self.returned(outputs)

    @hidden_from_dynamo
    def _device_kernel(self, /, *arguments: Any, **options: Any) -> Any:
        tensors = self.flatten(arguments)
        check_strided(self.name, *tensors)
        return self.returned(self.run(tensors, settle(options)))

    def _fake_kernel(self, /, *arguments: Any, **options: Any) -> Any:
        call = self.describe(self.flatten(arguments), settle_and_guard(options))
        select.check_request(options["backend"], call.problem)
        plans.note_traced(call.problem.pointwise.math.variant)
        return self.returned(call.allocate())

    @hidden_from_dynamo
    def composite_kernel(self, /, *arguments: Any, **options: Any) -> Any:
        return self.returned(self.composite(self.flatten(arguments), settle_and_guard(options)))

    def _vmap_kernel(self, info: Any, dims: Any, /, *arguments: Any, **options: Any) -> Any:
        size = info.batch_size
        batched = [
            t if t is None else t.expand(size, *t.shape) if dim is None else t.movedim(dim, 0)
            for t, dim in zip(self.flatten(arguments), list[Any](self.flatten(dims)))
        ]
        outputs = self.vmap(batched, options)
        return self.returned(outputs), self.returned([0] * len(outputs))

    @hidden_from_dynamo
    def _autocast_kernel(self, device_type: str, /, *arguments: Any, **options: Any) -> Any:
        return self.returned(self.autocast(self.flatten(arguments), options, device_type))


class AnyActivationOp(LibraryOp[_CallT]):
    """An op that takes its activation as an argument.

    Its flat tensors are a named tuple of ``operands``, followed by the activation's own tensors.
    Those travel in its last positional argument, ``Tensor[] learnable``. A schema without it gets a
    twin op, ``_<name>_learnable``, since an overload would make the op ambiguous to ``opcheck``.
    """

    operands: Any  # the named tuple's class

    def __init__(self, schema: str, fields: Sequence[str] = ()) -> None:
        """``fields`` names the schema's tensors, if the named tuple has others or another order."""
        self.fields, self._count = fields or self.operands._fields, len(self.operands._fields)
        name, _, rest = schema.partition("(")
        tensors, _, options = rest.partition("*")
        # A list of tensors can have no default, and so neither can what comes before it.
        twin = f"_{name.lstrip('_')}_learnable({tensors.replace('=None', '')}Tensor[] learnable, *"
        self.register("fused_act", schema, *[twin + options] * ("learnable" not in tensors))

    def split(self, tensors: Arguments) -> tuple[Any, Any]:
        """Returns the named operands, and the activation's tensors."""
        return self.operands(*tensors[: self._count]), tensors[self._count :]

    def flatten(self, arguments: Sequence[Any]) -> Arguments:
        learnable = arguments[-1] if len(arguments) > len(self.fields) else ()
        return (*self.operands(**dict(zip(self.fields, arguments))), *learnable)

    def dispatch(self, tensors: Arguments, options: Options) -> list[Tensor]:
        return as_list(self(*self.split(tensors), **options))

    def __call__(self, operands: Any, learnable: Tensors = (), **options: Any) -> Any:
        arguments = [getattr(operands, name) for name in self.fields]
        if learnable or len(self.overloads) == 1:
            return self.overloads[-1](*arguments, list(learnable), **options)
        return self.overloads[0](*arguments, **options)


def as_list(result: Any) -> list[Tensor]:
    return list(result) if isinstance(result, (list, tuple)) else [result]


_registered: dict[tuple[str, str], LibraryOp[Any]] = {}
_integrations: list[Callable[[LibraryOp[Any]], None]] = []


def for_every_op(connect: Callable[[LibraryOp[Any]], None]) -> None:
    """Calls ``connect`` with each op that is registered, now or later."""
    _integrations.append(connect)
    for op in _registered.values():
        connect(op)
