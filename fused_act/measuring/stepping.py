"""Runs a model's step again and again from the same state, and leaves that state as it was."""

import collections
import itertools
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fused_act.internals.nn_modules import TENSOR_TABLES
from fused_act.measuring.turns import best_device
from fused_act.patching import swap

RESULT = "the result"
StepFunction = Callable[[Any], Tensor]


class Stepper:
    """A context manager. Gradients are set aside, and put back with the buffers and generators."""

    def __init__(self, model: nn.Module, step: StepFunction) -> None:
        self._model, self._step = model, step
        found = {each.device for each in itertools.chain(model.parameters(), model.buffers())}
        # An offloaded weight is on the meta device until its layer is called.
        self.devices = {best_device() if each.type == "meta" else each for each in found}
        self._generators = list(_generator_restorers(self.devices))
        self._buffers = [_Buffers(module) for module in model.modules()]
        self._trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        # The inputs that need gradients. The references are weak, since a step may make new ones.
        self._inputs = WeakIdKeyDictionary()
        self._output_gradient = torch.empty(0)

    def __enter__(self) -> "Stepper":
        self._gradients = [(each, each.grad) for each in self._trained.values()]
        self._drop_gradients()
        return self

    def __exit__(self, *_: object) -> None:
        for leaf, gradient in (*self._gradients, *self._inputs.items()):
            leaf.grad = gradient
        self.rewind()

    def rewind_generators(self) -> None:
        for restore in self._generators:
            restore()

    def rewind(self) -> None:
        self.rewind_generators()
        for buffers in self._buffers:
            buffers.restore()

    def forward(self) -> Tensor:
        result = self._step(self._model)
        if not isinstance(result, Tensor):
            raise TypeError(
                f"compare: step must return one tensor, not {type(result).__name__}. Return the "
                "loss or the logits, as in lambda model: model(**batch).loss."
            )
        if result.is_meta:
            raise ValueError("compare: step's result is on the meta device, where nothing runs.")
        if any(each.grad is not None for each in self._trained.values()):
            raise ValueError("compare: step must not run the backward. Only return the loss.")
        return result

    def run(self) -> None:
        """This is what is timed, so it leaves out the checks of ``forward``."""
        self._backward(self._step(self._model))
        self._drop_gradients()

    def results(self) -> Iterator[tuple[str, Tensor]]:
        """Runs a step from the start, and yields its result and then each gradient."""
        self.rewind()
        result, own = self.forward(), set(self._trained.values())
        inputs = [leaf for leaf in _leaves_of(result) if leaf not in own]
        for leaf in inputs:
            self._inputs.setdefault(leaf, leaf.grad)
            leaf.grad = None
        try:
            self._backward(result)
        except RuntimeError as error:
            if "a second time" not in str(error):
                raise
            raise ValueError(
                "compare: an input of step comes from a graph that has had its backward. "
                "Detach it, or compute it inside step."
            ) from error
        yield RESULT, result.detach()
        # Inputs have no names, and the two sides' graphs list them in different orders.
        alike = collections.defaultdict(list)
        for name, leaf in (*self._trained.items(), *((_describe(x), x) for x in inputs)):
            if leaf.grad is not None:
                alike[f"the gradient of {name}"].append(leaf.grad)
        for name, gradients in alike.items():
            yield name, sum(gradients[1:], gradients[0]).detach()
        self._drop_gradients()

    def _backward(self, result: Tensor) -> None:
        """Not ``autograd.grad``, which a reentrant checkpoint refuses."""
        if not result.requires_grad:
            return
        if result.numel() == 1:
            result.backward()
            return
        # Ones would give no gradient through a softmax or a norm.
        if len(self._output_gradient) < result.numel():
            generator = torch.Generator(result.device).manual_seed(0)
            self._output_gradient = result.new_empty(result.numel()).normal_(generator=generator)
        result.backward(self._output_gradient[: result.numel()].view(result.shape))

    def _drop_gradients(self) -> None:
        for leaf in itertools.chain(self._trained.values(), self._inputs):
            leaf.grad = None


def _describe(leaf: Tensor) -> str:
    return f"an input of shape {tuple(leaf.shape)}"


def _leaves_of(result: Tensor) -> Iterator[Tensor]:
    pending, seen = [result.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
            if isinstance(leaf := getattr(node, "variable", None), Tensor):
                yield leaf


def _generator_restorers(devices: set[torch.device]) -> Iterator[Callable[[], object]]:
    yield partial(torch.set_rng_state, torch.get_rng_state())
    for device in devices - {torch.device("cpu")}:
        module = torch.get_device_module(device)
        yield partial(module.set_rng_state, module.get_rng_state(device), device)
    yield partial(random.setstate, random.getstate())
    if numpy := sys.modules.get("numpy"):  # with which speech models draw their masks
        yield partial(numpy.random.set_state, numpy.random.get_state())


class _Buffers:
    """Those of one module.

    A forward that changes one may note that in an attribute, as dynamic RoPE does, so those go back
    too. Otherwise they stay, since they may describe something that is not restored.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module, self._table = module, vars(module)[TENSOR_TABLES[1]]
        self._entries, self._attributes = dict(self._table), self._data_attributes()
        # On the CPU, since some quantised layers keep their weights in buffers.
        self._values = [
            (buffer, buffer.detach().to("cpu", copy=True))
            for buffer in module.buffers(recurse=False)
            if buffer.layout == torch.strided and not buffer.is_meta
        ]

    def _data_attributes(self) -> dict[str, Any]:
        """Without those that patching changes."""
        ours, state = swap.form_of(self._module)[1], vars(self._module)
        return {k: v for k, v in state.items() if k not in ours and not callable(v)}

    def restore(self) -> None:
        written = [(each, old) for each, old in self._values if not torch.equal(each.cpu(), old)]
        if not written and [*map(id, self._table.values())] == [*map(id, self._entries.values())]:
            return
        with torch.inference_mode():
            for buffer, values in written:
                if buffer.shape != values.shape:
                    buffer.resize_(values.shape)
                buffer.data.copy_(values)  # A new version would break a pending backward.
        for name in self._data_attributes():
            del vars(self._module)[name]
        vars(self._module).update(self._attributes)
        self._table.clear()
        self._table.update(self._entries)
