"""Hands a formula to Inductor where that ties with our kernel, so that it fuses with others."""
