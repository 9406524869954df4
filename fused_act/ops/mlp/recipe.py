"""The public record of how ordinary weights are trained in FP8."""

from typing import NamedTuple


class FP8Recipe(NamedTuple):
    """What ``fp8=`` takes. ``fp8=True`` is ``FP8Recipe()``.

    Args:
        weight_gradients: False keeps the GEMMs of the weights' gradients in 16 bits.
        saved: True saves the pre-activations in FP8, at half the memory.
    """

    weight_gradients: bool = True
    saved: bool = False


Fp8 = bool | FP8Recipe


def flags_of(recipe: FP8Recipe) -> tuple[int, int]:
    """As the ops take it."""
    return int(recipe.weight_gradients), int(recipe.saved)


def recipe_of(name: str, fp8: object) -> FP8Recipe | None:
    if fp8 is False:
        return None
    if fp8 is True:
        return FP8Recipe()
    if not (isinstance(fp8, FP8Recipe) and all(isinstance(each, bool) for each in fp8)):
        raise TypeError(f"{name}: fp8 must be a bool or an fa.FP8Recipe of bools, not {fp8!r}.")
    return fp8
