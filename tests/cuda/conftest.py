import pytest
import torch
from stand_in import StandIn


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def card(request):
    """Each test runs on the stand-in, and on a real GPU where there is one."""
    if request.param == "stand-in":
        with StandIn().installed():
            yield
    elif torch.cuda.is_available():
        yield
    else:
        pytest.skip("there is no GPU")


@pytest.fixture
def stand_in(request):
    with StandIn(**getattr(request, "param", {})).installed() as card:
        yield card
