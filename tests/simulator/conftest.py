import pytest

from qmetric_lightning.simulator import METHODS


@pytest.fixture(params=METHODS, scope="module")
def method(request):
    return request.param
