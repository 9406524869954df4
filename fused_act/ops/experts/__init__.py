"""The ops ``moe`` and ``grouped_mlp``: an MLP for each of a stack of experts."""
