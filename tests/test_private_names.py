"""The private names of other libraries that `layers/` and `experiments/` rely on.

None has a public counterpart. Most are read with a default, set, or matched as text, so the code
would go on silently without them. Those of Qiskit's networks are in `layers/test_accelerated.py`.
"""

import sys

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader


def test_a_module_keeps_its_parts_and_hooks_under_these_names():
    module = nn.ModuleDict({"inner": nn.Identity()})
    module.register_parameter("weight", nn.Parameter(torch.zeros(1)))
    module.register_buffer("count", torch.zeros(1))
    tables = [list(vars(module)[name]) for name in ("_modules", "_parameters", "_buffers")]
    assert tables == [["inner"], ["weight"], ["count"]]
    hooks = {abs, min}
    module.register_forward_hook(abs), module.register_forward_pre_hook(min)
    held = [each for name, each in vars(module).items() if "_hook" in name and each]
    assert {hook for table in held for hook in table.values()} == hooks


def test_a_modules_call_has_a_frame_of_this_name():
    class Probe(nn.Module):
        def forward(self):
            return sys._getframe(1).f_code.co_name

    assert Probe()() == "_call_impl"


def test_autograd_shows_where_a_tensor_comes_from():
    weight, factor = nn.Parameter(torch.ones(2)), torch.tensor(3.0)
    assert weight[1:]._is_view()
    assert weight[1:]._base is weight
    assert (weight * factor).grad_fn._saved_other == (factor * weight).grad_fn._saved_self == 3


def test_torch_tells_when_a_transform_is_on():
    seen = [torch._C._are_functorch_transforms_active()]
    torch.vmap(lambda x: seen.append(torch._C._are_functorch_transforms_active()) or x)(
        torch.ones(1)
    )
    assert seen == [False, True]


def test_a_loaders_iterator_has_this_base_class():
    assert "_BaseDataLoaderIter" in [kind.__name__ for kind in type(iter(DataLoader([0]))).mro()]


@pytest.mark.slow
def test_a_combined_scheduler_lists_its_parts():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    parts = [lr_scheduler.ConstantLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.5)]
    assert list(lr_scheduler.ChainedScheduler(parts)._schedulers) == parts
    assert list(lr_scheduler.SequentialLR(optimizer, parts, [1])._schedulers) == parts


def test_a_lightning_module_keeps_its_trainer_under_this_name():
    module, trainer = LightningModule(), object()
    vars(module)["_trainer"] = trainer
    assert module.trainer is trainer


@pytest.mark.slow
def test_a_qnode_is_called_through_this_method_and_keeps_its_last_call():
    qml = pytest.importorskip("pennylane")
    qnode = qml.QNode(lambda: qml.expval(qml.Z(0)), qml.device("default.qubit"))
    qnode()
    assert {"_tape", "_qfunc_output"} <= vars(qnode).keys()
    qnode._impl_call = lambda: "ours"
    assert qnode() == "ours"
