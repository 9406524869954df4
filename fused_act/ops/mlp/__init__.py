"""The MLP, written once: dense or a stack of experts, with or without low-rank terms."""
