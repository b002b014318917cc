from pathlib import Path

import pytest

from qmetric_lightning.cli.lightning_cli import TrainingCLI
from qmetric_lightning.cli.main import main
from qmetric_lightning.cli.train_arguments import expand_arguments

pytestmark = pytest.mark.usefixtures("scratch_folder")


def built(config, *arguments):
    Path("configs").mkdir()
    Path("configs/narrow.yaml").write_text("class_path: classical\ninit_args: {hidden_width: 2}")
    Path("configs/run.yaml").write_text(config)
    options = ["--config=configs/run.yaml", "--data.counts=10", *arguments]
    return TrainingCLI(expand_arguments(options)).model


@pytest.mark.parametrize(
    ("config", "arguments", "expected"),
    [
        ("model: hybrid", [], {"ansatz_reps": 3}),
        ("model: Classical", ["--model.hidden_width=4"], {"hidden_width": 4}),
        ("model: classical", ["--model=hybrid"], {"ansatz_reps": 3}),
        ("model: {class_path: classical, init_args: {hidden_width: 4}}", [], {"hidden_width": 4}),
        ("model: {<<: {ansatz_reps: 1}, ansatz_reps: 2}", [], {"ansatz_reps": 2}),
        ("model: narrow.yaml", [], {"hidden_width": 2}),
        ("model: {learning_rate: 1e-3}", [], {"learning_rate": 0.001}),
        ('{"model": {"n_features": 4}, "data": {"n_components": 4}}', [], {"n_features": 4}),
    ],
)
@pytest.mark.slow
def test_a_file_names_a_model_as_the_command_line_does(config, arguments, expected):
    assert expected.items() <= built(config, *arguments).hparams.items()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("model: {n_features: 4}", "n_features to 4, but data.n_components makes it 3"),
        ("model.init_args.n_features: 4", "n_features to 4"),
        ("model: {class_path: classical, init_args: {n_classes: 3}}", "data.digits makes it 2"),
        ("model: quantum", "hybrid or classical"),
        ("trainer: {max_epoch: 2}", "Did you mean --trainer.max_epochs?"),
        ("max_epochs: 2", "Did you mean --trainer.max_epochs?"),
        ("trainer:\n\tmax_epochs: 2", '"run.yaml", line 2'),
        ("data: {seed: 1}\ntrainer: {}\ndata: {batch_size: 4}", "data twice, on lines 1 and 3"),
        ('{"data": {"seed": 1, "seed": 2}}', "has seed twice"),
        ("data.seed: 1\ndata: {seed: 2}", "sets data.seed twice"),
        ("", "run.yaml holds no options"),
    ],
)
def test_a_wrong_file_gets_one_line_and_leaves_no_run(config, message, capsys):
    Path("run.yaml").write_text(config)
    with pytest.raises(SystemExit, match="2"):
        main(["train", "--config", "run.yaml"])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("lightning_logs").exists()
