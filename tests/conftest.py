import pytest
import torch
from hypothesis import settings
from qiskit.circuit.library import real_amplitudes, zz_feature_map

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# The suite runs one worker per core.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(
    params=[
        "cpu",
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
        ),
    ]
)
def device(request):
    return request.param


@pytest.fixture
def case_study():
    """The paper's circuit, its input parameters and its weight parameters."""
    feature_map, ansatz = zz_feature_map(3, reps=1), real_amplitudes(3, reps=3)
    return feature_map.compose(ansatz), list(feature_map.parameters), list(ansatz.parameters)
