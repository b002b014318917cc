"""scikit-learn's usual models, tuned by cross-validation on the training rows alone."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.task import Task
from qmetric_lightning.task.scoring import as_table

MOST_INPUTS, MOST_TARGETS = 4096, 16


def baseline_readings(
    task: Task, inputs: Tensor, targets: Tensor, asked: Tensor
) -> Iterator[tuple[str, Tensor]]:
    """Each model's name, and its predictions for the inputs `asked`, as `Task.read` gives them."""
    width = 1 if task.kind == "classes" else task.width
    if inputs.shape[1] > MOST_INPUTS or width > MOST_TARGETS:
        raise NotMeasurableError(
            f"They take up to {MOST_INPUTS} inputs and {MOST_TARGETS} targets a row, and the "
            f"batches have {inputs.shape[1]} and {width}."
        )
    known, new = (as_table(rows).nan_to_num(0, 0, 0).numpy() for rows in (inputs, asked))
    known, new = map(StandardScaler().fit(known).transform, (known, new))
    truth = task.classes(targets)[:, None] if task.kind == "classes" else task.encode(targets)
    is_regression = task.kind == "regression"
    for name, (model, grid) in _models(is_regression, known.shape[1]).items():
        search = GridSearchCV(
            model,
            grid,
            scoring="r2" if is_regression else "balanced_accuracy",
            cv=KFold(3, shuffle=True, random_state=0),
            n_jobs=1,
        )
        columns = [_predicted(search, known, y, new, is_regression) for y in truth.T.numpy()]
        reading = torch.from_numpy(np.stack(columns, axis=1))
        yield (
            name,
            torch.eye(task.width).double()[reading[:, 0]] if task.kind == "classes" else reading,
        )


def _predicted(
    search: GridSearchCV, known: np.ndarray, truth: np.ndarray, new: np.ndarray, is_number: bool
) -> np.ndarray:
    if np.ptp(truth) == 0:
        return np.full(len(new), truth[0])
    centre, spread = (truth.mean(), truth.std()) if is_number else (0, 1)
    with warnings.catch_warnings(action="ignore"):  # of folds that lack a rare class
        search.fit(known, (truth - centre) / spread if is_number else truth)
    return search.predict(new) * spread + centre


def _models(is_regression: bool, width: int) -> dict[str, tuple[Any, dict[str, list[Any]]]]:
    forest = {"n_estimators": 50, "max_features": "sqrt", "random_state": 0, "n_jobs": 1}
    strengths = [0.01, 1.0, 100.0]
    if is_regression:
        linear = Ridge(), {"alpha": strengths}
        kernel, trees = SVR(epsilon=0.05), RandomForestRegressor(**forest)
    else:
        balanced = {"class_weight": "balanced"}
        linear = LogisticRegression(**balanced), {"C": strengths}
        kernel, trees = (
            SVC(random_state=0, **balanced),
            RandomForestClassifier(**forest, **balanced),
        )
    widths = [factor / width for factor in (0.2, 1, 5)]
    return {
        "linear": linear,
        "svm": (kernel, {"C": [1.0, 10.0, 100.0], "gamma": widths}),
        "forest": (trees, {"min_samples_leaf": [1, 5]}),
    }
