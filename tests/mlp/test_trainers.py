"""Trainers touch weights and gradients between and during the passes. Every form allows that."""

import contextlib
import functools
import gc
import itertools
import os
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

import fused_act as fa
from tests.mlp.forms import adapted_layers, having, over, weights_of
from tests.mlp.modules import HIDDEN, TOKENS, WIDTH, factors_of
from tests.mlp.observing import (
    CHECKPOINTS,
    IN_BF16,
    TOLERANCES,
    accumulated,
    assert_alike,
    assert_near,
    checkpointed,
    counting_flops,
    gradients,
    loss_of,
    seeded,
    step,
    trainable,
)

pytestmark = pytest.mark.dispatch
each_checkpoint = pytest.mark.parametrize("around", CHECKPOINTS.values(), ids=CHECKPOINTS)
# Ours may take another path once it has seen a call, so most of these tests take several steps.
STEPS = 3


def step_in_hooks(module, x, around, lr=0.004, steps=STEPS):
    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    optimizers = {p: torch.optim.SGD([p], lr=lr) for p in trainable(module).values()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)
    return [step(module, x.detach().requires_grad_(), around(module)) for _ in range(steps)]


@each_checkpoint
def test_an_optimizer_may_step_in_a_gradients_hook(twins, around):
    def observe(module, x):
        return step_in_hooks(module, x, around), trainable(module)

    assert_alike(twins, observe)


@each_checkpoint
@over(having("typical"))
def test_an_optimizer_may_step_in_a_gradients_hook_in_bfloat16(twins, around):
    observe = functools.partial(step_in_hooks, around=around, lr=0.1, steps=1)
    assert_alike(twins.to(torch.bfloat16), observe, IN_BF16)


# An opaque base that is called again reads its weight again, as in any checkpoint.
@over(name for name in having() if name != "peft_opaque_recompute")
@pytest.mark.parametrize("frozen", [False, True], ids=["learning", "frozen"])
def test_assigning_to_data_does_not_reach_the_backward(twins, frozen):
    def observe(module, x):
        tensors, results = [x, *weights_of(module).values()], []
        module.requires_grad_(not frozen)
        for _ in range(STEPS):
            value, kept = module(x), [tensor.data for tensor in tensors]
            for tensor in tensors:
                tensor.data = torch.full_like(tensor, torch.nan)
            results.append(gradients(module, x, value))
            for tensor, data in zip(tensors, kept):
                tensor.data = data
        return results

    assert_alike(twins, observe)


@over(name for name in having() if name != "peft_opaque_recompute")
@pytest.mark.parametrize(
    ("reentrant", "frozen"),
    [(False, False), (False, True), (True, True)],  # .backward() needs its leaves' shapes
    ids=["learning", "frozen", "reentrant"],
)
def test_weights_may_be_released_inside_a_checkpoint(twins, reentrant, frozen):
    def observe(module, x):
        offloaded = {weight: weight.data for weight in weights_of(module).values()}

        def block(x):
            for weight, data in offloaded.items():
                weight.data = data.clone()
            try:
                return module(x)
            finally:
                for weight in offloaded:
                    weight.data = weight.new_empty(0)

        module.requires_grad_(not frozen)
        block = checkpointed(block, reentrant)
        if reentrant:
            return [step(module, x.detach().requires_grad_(), block) for _ in range(STEPS)]
        return [gradients(module, x, block(x)) for _ in range(STEPS)]

    assert_alike(twins, observe)


class Resharding:
    """As FSDP does, it frees the weights' storage after the forward, and fills it again later."""

    def __init__(self, module):
        self.copies = {weight: weight.detach().clone() for weight in weights_of(module).values()}
        self.in_backward, self.squatters = False, []
        module.register_forward_pre_hook(lambda *_: self.restore())
        module.register_forward_hook(lambda *_: None if self.in_backward else self.release())

    def release(self):
        for weight, copy in self.copies.items():
            weight.data.fill_(torch.nan)
            weight.untyped_storage().resize_(0)
            self.squatters.append(torch.full_like(copy, torch.nan))  # so that the address changes

    def restore(self):
        for weight, copy in self.copies.items():
            if not weight.untyped_storage().nbytes():
                weight.untyped_storage().resize_(copy.nbytes)
                weight.data.copy_(copy)

    def before_backward(self, _):
        self.in_backward = True
        self.restore()


@each_checkpoint
def test_the_weights_storage_may_be_freed_and_restored_by_hooks(twins, around):
    def observe(module, x):
        def block(x):
            resharding.in_backward = False
            value = around(module)(x)
            value.register_hook(resharding.before_backward)
            return value

        resharding = Resharding(module)
        return [step(module, x.detach().requires_grad_(), block) for _ in range(STEPS)]

    assert_alike(twins, observe)


def _cast_and_clamp(self, x, dtype):
    return x.to(dtype).clamp(-0.1, 0.1)


@over(having("peft"))
@pytest.mark.parametrize("owner", ["subclass", "instance", "class"])
@pytest.mark.parametrize("patched_since", [False, True])
@pytest.mark.filterwarnings("ignore:fa.patch found nothing")
def test_a_peft_layers_own_cast_of_its_input_is_honoured(twins, owner, patched_since, monkeypatch):
    before = assert_alike(twins, step, x=(x := twins.input()))
    for layer in *adapted_layers(twins.stock)[1:], *adapted_layers(twins.ours)[1:]:
        if owner == "subclass":
            layer.__class__ = type("Own", (type(layer),), {"_cast_input_dtype": _cast_and_clamp})
        elif owner == "instance":
            layer._cast_input_dtype = functools.partial(_cast_and_clamp, layer)
        else:
            monkeypatch.setattr(type(layer), "_cast_input_dtype", _cast_and_clamp)
    if patched_since:
        fa.unpatch(twins.ours)
        fa.patch(twins.ours, recompute=twins.form.has("recompute"))
    assert not torch.allclose(assert_alike(twins, step, x=x)["value"], before["value"], atol=0.01)


@over(having("lora"))
@pytest.mark.parametrize(
    "pruned", [slice(1), slice(-1, None), slice(None)], ids=["in", "out", "all"]
)
def test_an_adapter_may_have_rank_0(twins, pruned):
    def observe(module, x):
        for layer in adapted_layers(module)[pruned]:
            a, b = factors_of(layer)
            layer.lora_A["default"].weight = nn.Parameter(a.new_empty(0, a.shape[1]))
            layer.lora_B["default"].weight = nn.Parameter(b.new_empty(b.shape[0], 0))
        with torch.no_grad():
            inferred = module(x)
        return inferred, step(module, x)

    assert_alike(twins, observe)


def nodes_under(value):
    nodes = [value.grad_fn]
    for node in nodes:
        for following, _ in node.next_functions:
            if following is not None and following not in nodes:
                nodes.append(following)
    return nodes


CHANGES = {
    "new": lambda grad: 3 * grad,
    "in_place": lambda grad: grad.mul_(3),
    "through_data": lambda grad: (grad.data.mul_(3), grad)[1],
}
each_change = pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)


def check_biases_follow_hooks(twins, change):
    """x's last feature is 1, so a first bias's gradient is the last column of its weight's."""
    module, x = twins.ours.requires_grad_(), twins.input()
    x[..., -1] = 1
    biases = [n for n, p in weights_of(module).items() if "bias" in n and p.shape[-1] != HIDDEN]

    def hook(grads, *_):
        def has_rows(grad):  # rather than belonging to one parameter, or being a placeholder
            dense = grad is not None and 0 not in grad.stride()
            return dense and grad.shape[:-1].numel() in (TOKENS, 2 * TOKENS)

        return tuple(change(grad) if has_rows(grad) else grad for grad in grads)

    def observe(module, x, position=0, register=None):
        value = module(x)
        if register:
            getattr(nodes_under(value)[position], register)(hook)
        return gradients(module, x, value)

    unhooked, changed = seeded(observe, module, x), 0
    count = len(nodes_under(seeded(type(module).__call__, module, x)))
    for position, register in itertools.product(
        range(count), ["register_prehook", "register_hook"]
    ):
        found = seeded(functools.partial(observe, position=position, register=register), module, x)
        for name in biases:
            weight = found[name.replace("bias", "weight")]
            column = weight[..., -1] if weight.shape[-1] == HIDDEN else weight[..., -1, :]
            assert_near(found[name], column, TOLERANCES[x.dtype], f"{name}, {register} {position}")
            changed += not torch.equal(found[name], unhooked[name])
    assert changed


@each_change
@over(having(but=["unbiased", "opaque", "fp8"]))
def test_a_hooks_change_of_a_gradient_reaches_a_bias_as_it_does_the_weight(twins, change):
    check_biases_follow_hooks(twins, change)


@each_change
@over(["pair"])
@pytest.mark.usefixtures("on_hoppers_gemm")
def test_a_hooks_change_reaches_a_bias_that_the_gemm_could_sum(twins, change):
    check_biases_follow_hooks(twins.to(torch.bfloat16), change)


def count_alive(references):
    return sum(reference() is not None for reference in references)


def count_reachable(references):
    if count_alive(references):
        gc.collect()
    return count_alive(references)


def test_a_checkpoint_does_not_keep_lent_weights_alive(twins):
    def observe(module, x):
        def block(x):  # as a hypernetwork does, or a layer that gathers its shards
            lent = {name: parameter.tanh() for name, parameter in trainable(module).items()}
            storages.extend(weakref.ref(tensor.untyped_storage()) for tensor in lent.values())
            return torch.func.functional_call(module, lent, x)

        storages = []
        value = checkpointed(block)(x)
        after_forward = count_reachable(storages)
        found = gradients(module, x, value)
        return after_forward, count_reachable(storages), found

    assert assert_alike(twins, observe)[:2] == (0, 0)


@contextlib.contextmanager
def without_gc():
    """Yields a list, which afterwards holds the shape of each tensor that only a cycle kept."""
    gc.disable()
    gc.collect(0)  # Whatever is made from here on stays in that generation.
    try:
        yield (shapes := [])
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect(0)
        shapes += [each.shape for each in gc.garbage if issubclass(type(each), torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()


def check_nothing_is_left(twins):
    def storages_of_a_step(tokens):
        x = twins.input(tokens).requires_grad_()
        return [weakref.ref(t.untyped_storage()) for t in (x, *step(twins.ours, x).values())]

    storages_of_a_step(TOKENS)  # Imports leave cycles behind.
    with without_gc() as in_cycles:
        alive = [count_alive(storages_of_a_step(n)) for n in (11, 12, 12, 12, 19, 33, 70, 11)]
    assert not any(alive)
    assert not in_cycles


def test_steps_leave_no_tensor_to_the_garbage_collector(twins):
    check_nothing_is_left(twins)


@over(having("typical"))
def test_steps_in_bfloat16_leave_no_tensor_to_the_garbage_collector(twins):
    check_nothing_is_left(twins.to(torch.bfloat16))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_step_while_a_thread_of_its_parent_does(python):
    """The thread stops at points all along its steps, and at each the main thread forks."""
    program = """
        import itertools, os, queue, signal, sys, threading, torch
        import fused_act as fa
        from tests.mlp.forms import make_twins
        from tests.mlp.observing import assert_alike, step

        def steps(twins, tokens, on_call):
            def profile(frame, event, _):
                if event == "call" and frame.f_code.co_filename.startswith(fa.__path__[0]):
                    on_call()

            sys.setprofile(profile)
            for _ in range(3):
                step(twins.ours, twins.input(tokens).requires_grad_())
            sys.setprofile(None)

        def stop_now_and_then():
            if next(calls) % stride == 0:
                stops.put(forked := threading.Event())
                forked.wait(1)  # A fork may itself wait until this thread has let go of a lock.

        def child(twins):
            signal.alarm(30)  # ends one that hangs
            for _ in range(3):
                assert_alike(twins, step, x=twins.input(150))

        torch.set_num_threads(1)
        for name in "pair", "lora", "moe":
            twins, childs = make_twins(name), make_twins(name)
            assert_alike(twins, step)
            steps(twins, 33, (calls := itertools.count()).__next__)
            stride, calls, stops = next(calls) // 16 + 1, itertools.count(), queue.Queue()
            run = lambda: (steps(twins, 70, stop_now_and_then), stops.put(None))
            threading.Thread(target=run, daemon=True).start()
            statuses = []
            for forked in iter(lambda: stops.get(timeout=120), None):
                if not (pid := os.fork()):
                    try:
                        child(childs)
                        os._exit(0)
                    finally:
                        os._exit(1)
                statuses.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                assert statuses[-1] == 0, (name, statuses)
                forked.set()
            print(name, len(statuses) > 1)
    """
    # Autograd refuses to run in a fork once it has started a GPU's thread.
    printed = python(program, CUDA_VISIBLE_DEVICES="")
    assert printed.splitlines() == ["pair True", "lora True", "moe True"]


def split_backward(module, x):
    """The FLOPs of each half, and the gradients."""
    weights = [*trainable(module).values()]
    loss = loss_of(module(x))  # which alone holds the graph, until it is detached
    with counting_flops() as first:
        _, groups = stage_backward_input([loss], None, [x], iter(weights))
    with counting_flops() as second:
        stage_backward_weight(iter(weights), groups)
    return (first(), second()), accumulated(module, x)


def freeze_last_projection(module):
    for name, weight in weights_of(module).items():
        if name.startswith(("down", "fc2")):
            weight.requires_grad_(False)


@pytest.mark.parametrize("last_frozen", [False, True])
def test_pipelinings_split_backward_gives_the_whole_ones_gradients(twins, last_frozen):
    def observe(module, x):
        if last_frozen:
            freeze_last_projection(module)
        whole = module is twins.stock
        return gradients(module, x, module(x)) if whole else split_backward(module, x)[1]

    if twins.form.has("opaque") and torch.__version__ < "2.16":
        pytest.skip("there it adds up the gradients of a node's two outputs, and raises")
    for _ in range(8):  # The order of its groups of weights depends on the nodes' addresses.
        assert_alike(twins, observe)


@over(having("dense", but=["recompute", "learnable", "recipe"]))
@pytest.mark.parametrize("last_frozen", [False, True])
def test_pipelinings_split_backward_repeats_no_gemm(twins, last_frozen):
    def observe(module, x):
        if last_frozen:
            freeze_last_projection(module)
        return split_backward(module, x)

    assert_alike(twins, observe)


@over(["pair"])
def test_a_gated_mlps_split_backward_is_six_gemms(twins):
    gemm = 2 * TOKENS * HIDDEN * WIDTH
    assert seeded(split_backward, twins.ours, twins.input())[0] == (3 * gemm, 3 * gemm)
