"""Reports with chosen values, for the comparison's tests."""

from qmetric_lightning.report.record import LayerRecord, Run
from qmetric_lightning.report.report import Report


def report_of(model="Hybrid", seed=0, *, tsi=1.0, tei=0.5, accuracy=0.95, **run):
    """A two-epoch run, with a quantum layer unless `model` is "Classical". None skips a metric."""
    values = {"tsi": tsi, "tei": tei}
    history = {"val_acc": [0.5, accuracy], "val_loss": [0.7, 1 - accuracy]}
    is_hybrid = model != "Classical"
    defaults = {"status": "finished", "epochs": 2, "score_key": "val_acc", "score_threshold": 0.9}
    return Report(
        run=Run(model=model, seed=seed, **defaults | run),
        metrics={key: value for key, value in values.items() if value is not None}
        | ({"qlr": 0.6, "qos": 2.0 + (seed or 0)} if is_hybrid else {}),
        skipped={key: "Too few epochs." for key, value in values.items() if value is None},
        history=history,
        epochs={key: [1, 2] for key in history},
        layers={"quantum": LayerRecord(qubits=3)} if is_hybrid else {},
    )


def seeds_of(model, **columns):
    """One report for each position in the lists of values."""
    rows = zip(*columns.values(), strict=True)
    return [
        report_of(model, seed, **dict(zip(columns, row, strict=True)))
        for seed, row in enumerate(rows)
    ]
