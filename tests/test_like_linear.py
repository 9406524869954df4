"""Under autograd and autocast, our linear functions, layers and patched blocks are as F.linear."""

import functools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.mlps import Calls
from tests.twins import assert_alike, gradients, twins_fixture

pytestmark = pytest.mark.dispatch
twins = twins_fixture()
aten = torch.ops.aten


class Gemms(Calls):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, function, types, args, kwargs=None):
        name = function.__name__.partition(".")[0]
        self.count += name in ("mm", "addmm", "addmm_", "mlp") or name.startswith("_mlp_backward")
        self.count += 2 * (name == "_paired_matmul")
        if name in ("linear_act", "_linear_act_for_backward", "mlp"):
            weights = args[1 : 4 if name != "mlp" else 6 : 2 if name != "mlp" else 4]
            self.count += sum(weight is not None for weight in weights)
        return super().__torch_dispatch__(function, types, args, kwargs)


def test_assigning_to_data_does_not_reach_the_backward(twins):
    def observe(module, x):
        value = module(x)
        for tensor in (x, *module.parameters()):
            tensor.data = -tensor.data
        return gradients(module, x, value)

    assert_alike(twins, observe)


@pytest.mark.parametrize("grad", [True, False])
def test_autocast_casts_each_weight_once(twins, grad, device):
    def observe(module, x):
        with torch.autocast(device.type, torch.bfloat16), torch.set_grad_enabled(grad):
            with Calls() as calls:
                values = [module(x.detach().bfloat16()) for _ in range(4)]
            with Calls() as again:  # the cache is the one that F.linear uses
                F.linear(x.bfloat16(), next(module.parameters()))
        return calls.names.count("_to_copy"), again.names.count("_to_copy"), values[0].requires_grad

    assert_alike(twins, observe)


def test_calls_under_autocast_save_one_copy_of_each_weight(twins, device):
    def observe(module, x):
        saved = []
        with (
            torch.autocast(device.type, torch.bfloat16),
            torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        ):
            value = sum(module(x).float() for _ in range(4))
        copies = {t.data_ptr() for t in saved if t.numel() == 16 * 24}
        return len(copies), [g / g.norm() for g in gradients(module, x, value)]

    assert_alike(twins, observe, rtol=0, atol=5e-3)


def test_a_new_autocast_block_sees_new_weights(twins, device):
    def observe(module, x):
        values = []
        for _ in range(2):
            with torch.autocast(device.type, torch.bfloat16):
                values.append(module(x))
            with torch.no_grad():
                next(module.parameters()).neg_()
        return values

    assert_alike(twins, observe, rtol=0.02, atol=5e-3)


@pytest.mark.parametrize("requested", [[0], [1], [2], [-2], [-1], [0, -2]], ids=str)
@pytest.mark.parametrize("accumulate", [False, True])
def test_a_backward_computes_only_what_is_asked_for(twins, requested, accumulate):
    counts = []

    def observe(module, x):
        loss, leaves = module(x).square().sum(), [[x, *module.parameters()][i] for i in requested]
        with Gemms() as gemms:
            found = (
                loss.backward(inputs=leaves) if accumulate else torch.autograd.grad(loss, leaves)
            )
        counts.append(gemms.count)
        return found or [leaf.grad for leaf in leaves]

    assert_alike(twins, observe)
    assert counts[1] == counts[0]


@pytest.mark.parametrize("frozen", [0, 2], ids=["trainable", "last_frozen"])
def test_pipelinings_split_backward(twins, frozen):
    def observe(module, x):
        parameters = list(module.parameters())
        trainable = parameters[: len(parameters) - frozen]
        for parameter in parameters[len(trainable) :]:
            parameter.requires_grad_(False)
        loss = module(x).square().sum()  # which alone holds the graph, until it is detached
        with Gemms() as first:
            found, groups = stage_backward_input([loss], None, [x], iter(trainable))
        with Gemms() as second:
            stage_backward_weight(iter(trainable), groups)
        return first.count, second.count, found, [parameter.grad for parameter in trainable]

    assert assert_alike(twins, observe)[0] in (2, 3)


def test_a_retained_graph_is_freed_with_its_results(twins):
    def observe(module, x):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved.append(weakref.ref(held := t.detach())) or held, lambda t: t
        ):
            loss = module(x).square().sum()
        found = torch.autograd.grad(loss, x, retain_graph=True)
        del loss
        return found, any(reference() is not None for reference in saved)

    assert_alike(twins, observe)


def test_offloading_frees_what_was_saved(twins):
    def observe(module, x):
        offloaded = []

        def pack(tensor):
            if tensor.numel() != 2 * 5 * 24:
                return tensor
            offloaded.append(weakref.ref(tensor.untyped_storage()))
            return tensor.detach().clone()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            value = module(x)
        return value, any(storage() is not None for storage in offloaded)

    assert_alike(twins, observe)


@pytest.mark.usefixtures("no_compiled_graphs")
@pytest.mark.parametrize("twins", ["gated_layer", "patched"], indirect=True)
def test_compiled_autograd_after_an_eager_forward(twins):
    def observe(module, x):
        loss = module(x).square().sum()
        with torch._dynamo.config.patch(compiled_autograd=module is twins[1]):
            torch.compile(lambda: loss.backward(), backend="aot_eager")()
        return [leaf.grad for leaf in (x, *module.parameters())]

    assert_alike(twins, observe)


def test_a_gradient_penalty(twins):
    def observe(module, x):
        (slope,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
        return [leaf.grad for leaf in (x, *module.parameters())]

    assert_alike(twins, observe)


def test_an_input_that_f_linear_copies_may_be_written_to(twins):
    def observe(module, x):
        stream = (x * 1).transpose(0, 1)
        stream += module(stream)
        return gradients(module, x, stream)

    assert_alike(twins, observe)


def test_autocast_where_saved_tensors_hooks_are_off(twins, device):
    def observe(module, x):
        with torch.autograd.graph.disable_saved_tensors_hooks("off"), torch.autocast(device.type):
            return module(x)

    assert_alike(twins, observe, rtol=0.02, atol=5e-3)


def every_other_matmul():
    seen = {False: 0, True: 0}

    def policy(context, op, *args, **kwargs):
        seen[context.is_recompute] += op is aten.addmm.default
        return op is aten.addmm.default and seen[context.is_recompute] % 2 == 1

    return policy


@pytest.mark.parametrize(
    "policy", [lambda: [aten.mm.default, aten.addmm.default], every_other_matmul]
)
def test_a_selective_checkpoint_saves_our_matmuls(twins, policy):
    def observe(module, x):
        contexts = functools.partial(create_selective_checkpoint_contexts, policy())
        with Gemms() as gemms:
            value = checkpoint(module, x, use_reentrant=False, context_fn=contexts)
            found = gradients(module, x, value)
        return gemms.count, found

    assert_alike(twins, observe)


@pytest.mark.parametrize("autocast", [False, True])
def test_enable_grad_inside_inference_mode(twins, autocast, device):
    def observe(module, x):
        module(x)
        casting = torch.autocast(device.type, torch.bfloat16, autocast)
        with torch.inference_mode(), torch.enable_grad(), casting:
            values = module(x), module(x * 1)
        return values, values[0].requires_grad

    assert_alike(twins, observe, **({"rtol": 0.02, "atol": 5e-3} if autocast else {}))
