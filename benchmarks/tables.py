"""What `qmetric train --data FILE` scores with its defaults, and how long a table takes to read.

python benchmarks/tables.py [--published FOLDER] [--seeds N]

FOLDER holds NAME_train.csv and NAME_test.csv for three data sets of XanaduAI/qml-benchmarks.
"""

import argparse
import logging
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from qmetric_lightning.datamodules import TableDataModule
from sklearn import datasets
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from qmetric_lightning.cli.lightning_cli import TrainingCLI
from qmetric_lightning.cli.train_arguments import expand_arguments

PUBLISHED = {"linear": 0.890, "manifold": 0.827, "curves": 1.0}
"""Data re-uploading's mean test accuracy (Bowles, Ahmed and Schuld, arXiv:2403.07059)."""

BUNDLED = ("iris", "wine", "breast_cancer", "digits", "diabetes")
UNWATCHED = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")


def score_on_test_file(train: Path, test: Path, seed: int) -> float:
    """The test accuracy, or R², of the command's defaults."""
    arguments = [f"--data={train}", f"--data.test_path={test}", f"--seed_everything={seed}"]
    arguments += [f"--trainer.{name}=false" for name in UNWATCHED]
    # Neither watching nor validating changes the training.
    arguments += ["--qmetric.verbose=false", "--trainer.limit_val_batches=0"]
    cli = TrainingCLI(expand_arguments(arguments))
    cli.trainer.callbacks.clear()
    cli.fit()
    scores = cli.trainer.callback_metrics
    return scores.get("test_acc", scores.get("test_r2")).item()


def print_row(name: str, files: tuple[Path, Path], seeds: int, peer: str, score: float) -> None:
    start = time.process_time()
    scores = [score_on_test_file(*files, seed) for seed in range(seeds)]
    seconds, median = (time.process_time() - start) / seeds, statistics.median(scores)
    met = ("yes" if median >= score - 0.05 else "NO") if name in PUBLISHED else ""
    spread = f"{min(scores):.3f} to {max(scores):.3f}"
    print(f"| {name} | {median:.3f} | {spread} | {peer} {score:.3f} | {met} | {seconds:.1f} |")


def print_scores(published: Path, seeds: int, folder: Path) -> None:
    print("| Table | Median test score | Range | Reference | Within 0.05 | CPU s a run |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, score in PUBLISHED.items() if published.is_dir() else ():
        files = published / f"{name}_train.csv", published / f"{name}_test.csv"
        print_row(name, files, seeds, "re-uploading", score)
    for name in BUNDLED:
        frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
        parts = train_test_split(frame, random_state=0)
        files = folder / "train.csv", folder / "test.csv"
        for part, file in zip(parts, files, strict=True):
            part.to_csv(file, index=False)
        train, test = ((part.iloc[:, :-1], part.iloc[:, -1]) for part in parts)
        linear = make_pipeline(
            StandardScaler(), Ridge() if name == "diabetes" else LogisticRegression()
        )
        print_row(name, files, seeds, "linear model", linear.fit(*train).score(*test))


def print_reading(folder: Path) -> None:
    print("\n| Rows of 20 features | MiB | Read, check, split and PCA, CPU s | µs a cell |")
    print("| --- | --- | --- | --- |")
    generator, file = np.random.default_rng(0), folder / "large.csv"
    for rows in (300, 30_000, 300_000):
        frame = pd.DataFrame(generator.normal(size=(rows, 20)).round(6)).add_prefix("x")
        frame.assign(label=generator.choice(["a", "b"], rows)).to_csv(file, index=False)
        start = time.process_time()
        TableDataModule(file).setup()
        seconds, size = time.process_time() - start, file.stat().st_size / 2**20
        print(f"| {rows:,} | {size:.1f} | {seconds:.2f} | {seconds / rows / 21 * 1e6:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--published", type=Path, default=Path("../shared/data/qml-benchmarks"))
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    with TemporaryDirectory() as scratch:
        print_scores(options.published, options.seeds, Path(scratch))
        print_reading(Path(scratch))
