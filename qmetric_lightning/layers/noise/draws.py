"""The random numbers of a layer that samples: seeded, apart from all others, and resumable."""

from typing import Any

import numpy as np
from torch import distributed, nn


class Draws(nn.Module):
    """Gives each call of the layer a generator of its own.

    Its state goes into a `state_dict`'s metadata, so the keys stay those of the stock model. Calls
    in evaluation mode are counted apart, so that validating more often does not change training.

    Attributes:
        standard_error: With trajectories, the root mean square of the last outputs' errors.
    """

    def __init__(self, seed: int, stream: int = 0) -> None:
        super().__init__()
        self.seed, self.calls = [seed, stream], [0, 0]
        self.standard_error: float | None = None

    def generator(self) -> np.random.Generator:
        """That of the next call. Each process of a distributed run has its own."""
        is_distributed = distributed.is_available() and distributed.is_initialized()
        rank, mode = distributed.get_rank() if is_distributed else 0, int(self.training)
        self.calls[mode] += 1
        return np.random.default_rng([*self.seed, rank, mode, self.calls[mode]])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["draws"] = [*self.seed, *self.calls]

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *_: Any) -> None:
        if saved := metadata.get("draws"):
            self.seed, self.calls = list(saved[:2]), list(saved[2:])
