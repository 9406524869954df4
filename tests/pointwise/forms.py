"""The forms in which a gated elementwise op takes gate and up, and a check of SwiGLU in each."""

from tests.support.oracle import Case, packed

SWIGLU = Case("swiglu")
FORMS = ["split", "chunks", "gate_up", "interleaved"]


def arranged(form, gate, up):
    """The inputs and options of a call in that form."""
    if form == "split":
        return [gate, up], {}
    if form == "chunks":
        return packed(gate, up, "gate_up").chunk(2, -1), {}
    return [packed(gate, up, form)], {"layout": form}


def check_form(form, gate, up, grad):
    inputs, options = arranged(form, gate, up)
    value, *gradients = SWIGLU.run(inputs, grad, **options)
    if options:
        both = gradients[0]
        gradients = (
            both.unflatten(-1, (-1, 2)).unbind(-1) if form == "interleaved" else both.chunk(2, -1)
        )
    SWIGLU.check([gate, up], grad, [value, *gradients])
