import pytest

from qmetric_lightning.simulator import simulation


@pytest.fixture(params=["kernel", "stages"], scope="module")
def either_executor(request):
    """Forces the choice that is otherwise made by estimated speed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(simulation, "kernel_is_faster", lambda *_: request.param == "kernel")
        yield
