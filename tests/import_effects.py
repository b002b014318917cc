"""Prints what importing the package loads and changes. Meant to run in a fresh process."""

import json
import logging
import os
import pickle
import random
import signal
import sys
import warnings
from importlib import import_module


def libraries():
    return {name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names


def python_settings():
    loggers = {"root": logging.root, **logging.root.manager.loggerDict}
    return {
        "environment": dict(os.environ),
        "exception hook": sys.excepthook,
        "interrupt handler": signal.getsignal(signal.SIGINT),
        "logging": {
            name: (logger.level, logger.propagate, list(logger.handlers), list(logger.filters))
            for name, logger in loggers.items()
            if isinstance(logger, logging.Logger)
            and (logger.level or logger.handlers or logger.filters or not logger.propagate)
        },
        "random stream": random.getstate(),
        "recursion limit": sys.getrecursionlimit(),
        "warnings": (list(warnings.filters), warnings.showwarning),
    }


def all_settings():
    import numpy as np
    import torch

    return python_settings() | {
        "matplotlib": repr(getattr(sys.modules.get("matplotlib"), "rcParams", None)),
        "numpy": (np.geterr(), np.get_printoptions()),
        "numpy's random stream": pickle.dumps(np.random.get_state()),
        "torch": (
            torch.are_deterministic_algorithms_enabled(),
            torch.get_default_device(),
            torch.get_default_dtype(),
            torch.get_float32_matmul_precision(),
            torch.get_num_threads(),
            torch.is_grad_enabled(),
        ),
        "torch's random stream": torch.get_rng_state().tolist(),
    }


def effects(statement, settings):
    before, loaded = settings(), libraries()
    exec(statement, {})
    return {
        "loaded": sorted(libraries() - loaded),
        "changed": [name for name, value in settings().items() if value != before[name]],
    }


if __name__ == "__main__":
    found = {"package": effects("import qmetric_lightning", python_settings)}
    # A user's model needs these frameworks anyway, and what they do on import is not up to us:
    # Lightning loads matplotlib through TorchMetrics, and rich, which draws a random number.
    import_module("qiskit_machine_learning.connectors")
    torch = import_module("torch")
    torch.optim.SGD([torch.zeros(1)])  # any optimizer loads torch's compiler and SymPy
    found["accelerate"] = effects("from qmetric_lightning import accelerate", all_settings)
    import_module("lightning.pytorch")
    found["every name"] = effects("from qmetric_lightning import *", all_settings)
    print(json.dumps(found))
