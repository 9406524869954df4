import pytest

from tests.mlp.forms import FORMS, make_twins


@pytest.fixture(params=FORMS)
def twins(request, device):
    """Each form in turn. `over` narrows them."""
    return make_twins(request.param, device)
