"""The classical baseline."""

from itertools import pairwise

from torch import Tensor, nn

from qmetric_lightning.functional.arguments import require_count

from .classifier import Classifier


class ClassicalClassifier(Classifier):
    """A fully connected network with ReLU: 3-10-1 by default, as in the paper.

    Args:
        n_features: The width of the input.
        n_classes: The number of classes, or None (null) for a regression.
        hidden_width: The units in each hidden layer.
        hidden_layers: The number of hidden layers; 0 gives logistic regression.
        learning_rate: Adam's learning rate.
    """

    def __init__(
        self,
        n_features: int = 3,
        n_classes: int | None = 2,
        hidden_width: int = 10,
        hidden_layers: int = 1,
        learning_rate: float = 0.01,
    ) -> None:
        super().__init__(n_features, n_classes, learning_rate)
        require_count(hidden_width, "hidden_width", 1)
        require_count(hidden_layers, "hidden_layers", 0)
        self.save_hyperparameters()
        widths = [n_features] + [hidden_width] * hidden_layers
        self.hidden = nn.Sequential()
        for width_in, width_out in pairwise(widths):
            self.hidden.extend([nn.Linear(width_in, width_out), nn.ReLU()])
        self.head = nn.Linear(widths[-1], self.n_logits)

    def logits(self, inputs: Tensor) -> Tensor:
        return self.head(self.hidden(inputs))
