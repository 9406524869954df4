"""Finds the op that computes an fx graph of elementwise functions. It knows nothing of modules."""


class LeftAlone(Exception):
    """Says why a subgraph, or the module that holds it, is not fused."""


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:100] or type(error).__name__
