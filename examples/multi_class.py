"""The bundled hybrid and classical models on three MNIST digits, and how they compare."""

from lightning.pytorch import Trainer, seed_everything
from qmetric_lightning.datamodules.mnist import MNISTDataModule
from qmetric_lightning.models.classical import ClassicalClassifier
from qmetric_lightning.models.hybrid import HybridClassifier

from qmetric_lightning import QMetric, compare


def train(kind):
    seed_everything(0)
    qmetric = QMetric(threshold=0.8)
    trainer = Trainer(max_epochs=8, callbacks=[qmetric], log_every_n_steps=5)
    data = MNISTDataModule(digits=(0, 1, 7), counts=120, n_components=4)
    trainer.fit(kind(n_features=4, n_classes=3, learning_rate=0.05), data)
    return qmetric.report


if __name__ == "__main__":
    hybrid, classical = train(HybridClassifier), train(ClassicalClassifier)
    # One seed shows how to call it. A conclusion needs several: pass lists of reports.
    print(compare(hybrid, classical).metrics)
