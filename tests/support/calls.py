"""Records the ops that run."""

from torch.utils._python_dispatch import TorchDispatchMode


def is_ours(op):
    return op.namespace.startswith("fused_act")


class Calls(TorchDispatchMode):
    """The names of all ops and of ours, and each call of ours with its arguments."""

    def __init__(self):
        super().__init__()
        self.names, self.ours, self.with_arguments = [], [], []

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        self.names.append(name := op.__name__.partition(".")[0])
        if is_ours(op):
            self.ours.append(name)
            self.with_arguments.append((op, args, kwargs or {}))
        return op(*args, **(kwargs or {}))
