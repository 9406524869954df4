import pytest

from tests.mlp.forms import FORMS, make_twins

if "peft" in FORMS:
    import peft  # noqa: F401  Before the collector is frozen, or each collection would walk it.


@pytest.fixture(params=FORMS)
def twins(request, device):
    """Each form in turn. `over` narrows them."""
    return make_twins(request.param, device)
