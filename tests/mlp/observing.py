"""How a form is run, watched and compared with its stock twin."""

import contextlib
import copy
import functools

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

# Of each tensor's own norm, so that small gradients count as much as large ones.
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.bfloat16: 0.03}
IN_BF16 = TOLERANCES[torch.bfloat16]


def error_of(result, exact):
    distance, size = (result.double() - exact.double()).norm(), exact.double().norm()
    return 0.0 if distance == 0 else float((distance / size).detach())


def assert_near(result, expected, tolerance, where="result"):
    """Compares nested containers. Whatever is not a tensor must be equal."""
    if isinstance(expected, torch.Tensor):
        assert isinstance(result, torch.Tensor), where
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype), where
        error = error_of(result, expected)
        assert error <= tolerance, where
    elif isinstance(expected, dict):
        assert result.keys() == expected.keys(), where
        for key in expected:
            assert_near(result[key], expected[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(expected, (list, tuple)):
        assert_near(dict(enumerate(result)), dict(enumerate(expected)), tolerance, where)
    else:
        assert result == expected, where


def seeded(observe, module, x):
    """Each run has the same dropout, and a leaf of its own."""
    torch.manual_seed(1)
    return observe(module, x.detach().clone().requires_grad_())


def assert_alike(twins, observe, tolerance=None, x=None):
    """`observe` takes a module and an input. Returns what it gave for ours."""
    x = twins.input() if x is None else x
    expected = seeded(observe, twins.stock, x)
    result = seeded(observe, twins.ours, x)
    assert_near(result, expected, tolerance or TOLERANCES[x.dtype])
    return result


def assert_as_accurate(twins, x, grad, dtype):
    """Under autocast, ours is about as close to float64 as stock, which must be close itself."""

    def observe(module, x):
        with torch.autocast(x.device.type, dtype, enabled=module is not wide):
            value = module(x)
        leaves = leaves_of(module, x)
        found = torch.autograd.grad(value, [*leaves.values()], grad.to(dtype).to(value.dtype))
        return {"value": value, **dict(zip(leaves, found))}

    # A GPU's dropout draws other masks in float64.
    wide = copy.deepcopy(twins.stock).to(torch.float32 if x.is_cuda else torch.float64)
    exact = seeded(observe, wide, x.to(next(wide.parameters())))
    stock, ours = (seeded(observe, module, x) for module in (twins.stock, twins.ours))
    stocks_errors = {name: error_of(stock[name], exact[name]) for name in exact}
    # With some of dropout's masks, one gradient underflows.
    assert sorted(stocks_errors.values())[-2] < 0.05, f"too hard for stock: {stocks_errors}"
    for name, stocks_error in stocks_errors.items():
        assert ours[name].dtype == stock[name].dtype, name
        error = error_of(ours[name], exact[name])
        assert error <= 2 * stocks_error + 4 * torch.finfo(dtype).eps, name


def trainable(module):
    return {name: p for name, p in module.named_parameters() if p.requires_grad}


def leaves_of(module, x):
    return ({"x": x} if x.requires_grad else {}) | trainable(module)


def loss_of(value):
    return value.to(torch.promote_types(value.dtype, torch.float32)).square().sum()


def gradients(module, x, value, **options):
    leaves = leaves_of(module, x)
    return dict(zip(leaves, torch.autograd.grad(loss_of(value), [*leaves.values()], **options)))


def accumulated(module, x):
    """Takes the gradients that a backward has left."""
    found = {name: leaf.grad for name, leaf in leaves_of(module, x).items()}
    module.zero_grad()
    return found


def step(module, x, function=None):
    """The value and every gradient. A reentrant checkpoint would refuse `autograd.grad`."""
    value = (module if function is None else function)(x)
    loss_of(value).backward()
    return {"value": value.detach(), **accumulated(module, x)}


def selective(policy):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return lambda function: checkpointed(function, context_fn=contexts)


def checkpointed(function, use_reentrant=False, **options):
    return functools.partial(checkpoint, function, use_reentrant=use_reentrant, **options)


CHECKPOINTS = {
    "no_checkpoint": lambda function: function,
    "checkpoint": checkpointed,
    "reentrant": functools.partial(checkpointed, use_reentrant=True),
}


@contextlib.contextmanager
def counting_flops():
    """Yields a function that gives the total."""
    with FlopCounterMode(display=False) as counter:
        counter.mod_tracker.__exit__()  # Its hooks would make our layers call their children.
        yield counter.get_total_flops


def flops_of(function, *arguments):
    with counting_flops() as total:
        function(*arguments)
    return total()


def saved_sizes(module, x, function=None):
    """The elements of each storage that a call saves, other than the parameters'."""
    own, saved = {p.untyped_storage().data_ptr() for p in module.parameters()}, {}

    def pack(tensor):
        if tensor.numel() and tensor.untyped_storage().data_ptr() not in own:
            saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        (module if function is None else function)(x)
    return sorted(t.untyped_storage().nbytes() // t.element_size() for t in saved.values())
