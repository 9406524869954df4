"""A formula's torch.library ops: schemas, checks, kernels, fakes, autograd, autocast and vmap."""
