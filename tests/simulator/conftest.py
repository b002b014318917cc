import pytest

from qmetric_lightning.simulator import METHODS, simulation


@pytest.fixture(params=METHODS, scope="module")
def method(request):
    return request.param


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    """Some tests patch how a circuit is compiled."""
    simulation._IN_USE.clear()
