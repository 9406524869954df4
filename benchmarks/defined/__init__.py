"""Activations that a user defines, beside torch.compile and inside an MLP."""
