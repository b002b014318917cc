import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

from qmetric_lightning import metrics
from qmetric_lightning.catalog import CATALOG
from tests.metrics.cases import CASES, SAMPLES


@pytest.fixture(params=CASES, scope="module")
def case(request):
    return CASES[request.param]


def agrees(value, expected):
    return float(value) == pytest.approx(expected, rel=1e-9, abs=0, nan_ok=True)


def test_the_cases_cover_every_class_and_each_has_its_acronym():
    classes = {getattr(metrics, name) for name in metrics.__all__}
    assert {type(case.build()) for case in CASES.values()} == classes
    by_name = {name.lower(): getattr(metrics, name) for name in metrics.__all__}
    for metric in classes:
        info = CATALOG[metric.key]
        assert by_name[info.acronym.replace("-", "").lower()] is metric
        assert metric.__name__ == info.name.title().replace(" The", "").replace(" ", "")


@pytest.mark.slow
@settings(max_examples=8)
@given(st.permutations(range(SAMPLES)), st.lists(st.integers(0, SAMPLES), max_size=6))
def test_any_order_and_split_gives_the_same_value(case, order, cuts):
    metric = case.build()
    for batch in case.data[order].tensor_split(sorted(cuts)):
        case.feed(metric.update, batch)
    assert agrees(metric.compute(), case.expected())


def test_forward_gives_the_batchs_value_and_accumulates(case, device):
    metric = case.build().to(device)
    for rows in torch.arange(SAMPLES).split(6):
        values = case.feed(metric, case.data[rows].to(device))
        assert agrees(torch.stack(values).mean(), case.expected(rows))
        assert agrees(metric.compute(), case.expected(slice(rows[-1] + 1)))


def test_copies_go_on_independently(case):
    metric = case.build()
    case.feed(metric.update, case.data[:10])
    for copy in (metric.clone(), pickle.loads(pickle.dumps(metric))):
        case.feed(copy.update, case.data[10:])
        assert agrees(copy.compute(), case.expected())
    assert agrees(metric.compute(), case.expected(slice(10)))


def test_state_can_be_saved_and_merged(case, tmp_path):
    first, second, loaded = case.build(), case.build(), case.build()
    case.feed(first.update, case.data[:10])
    case.feed(second.update, case.data[10:])
    assert not first.state_dict()
    first.persistent(True)
    torch.save(first.state_dict(), tmp_path / "state.pt")
    loaded.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    second.merge_state(loaded)
    assert agrees(second.compute(), case.expected())


def test_a_parents_cast_leaves_the_state_precise(case):
    metric = case.build()
    case.feed(metric.update, case.data[:10])
    torch.nn.ModuleList([metric]).to(torch.bfloat16).half()
    case.feed(metric.update, case.data[10:])
    assert agrees(metric.compute(), case.expected())


def test_updates_work_after_a_reset_in_inference_mode(case):
    metric = case.build()
    with torch.inference_mode():
        case.feed(metric.update, case.data[:3])
        metric.reset()
        case.feed(metric.update, case.data[:10])
    case.feed(metric.update, case.data[10:])
    assert agrees(metric.compute(), case.expected())


def test_neither_the_batch_nor_its_graph_is_kept(case):
    metric, batch = case.build(), case.data.clone().requires_grad_()
    case.feed(metric, batch)
    batch.detach().zero_()
    assert agrees(metric.compute(), case.expected())
    assert not metric.compute().requires_grad


def test_no_data_and_nan_give_nan_until_a_reset(case):
    metric = case.build()
    with pytest.warns(UserWarning, match="before the ``update``"):
        assert metric.compute().isnan()
    case.feed(metric.update, case.data[:2] * math.nan)
    case.feed(metric.update, case.data)
    assert metric.compute().isnan()
    metric.reset()
    case.feed(metric.update, case.data)
    assert agrees(metric.compute(), case.expected())


@pytest.mark.parametrize("method", ["update", "forward"])
def test_the_state_stops_growing(case, method):
    def entries():
        states = [state for state in metric.metric_state.values() if isinstance(state, list)]
        return sum(part.numel() for state in states for part in state)

    metric, columns = case.build(), case.data.shape[1]
    for _ in range(10):
        case.feed(getattr(metric, method), case.data)
        assert entries() <= (2 * columns + 2) * columns


@pytest.mark.slow
def test_plot_draws_the_value_under_the_metrics_name(case):
    metric = case.build()
    case.feed(metric.update, case.data)
    _, axes = metric.plot(ax=Figure().subplots())
    assert axes.get_ylabel() == type(metric).__name__
    assert agrees(axes.lines[0].get_ydata()[0], case.expected())
