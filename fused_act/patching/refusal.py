"""How any step of patching gives up on a module."""


class LeftAlone(Exception):
    """Says why a module is not patched."""


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:100] or type(error).__name__
