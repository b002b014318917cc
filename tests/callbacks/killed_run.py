"""A run that kills itself in its third epoch. Run it as a module, in the folder for its files."""

import os
import signal

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.callbacks import runs


class Kill(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (2, 2):
            os.kill(os.getpid(), signal.SIGKILL)


def fit(*callbacks, ckpt_path=None):
    torch.manual_seed(0)
    monitor, checkpoint = runs.quiet(), ModelCheckpoint(".", "saved", enable_version_counter=False)
    trainer = runs.trainer(monitor, checkpoint, *callbacks, max_epochs=4, enable_checkpointing=True)
    trainer.fit(runs.Classifier(), *runs.loaders(), ckpt_path=ckpt_path, weights_only=True)
    return monitor.report


if __name__ == "__main__":
    fit(Kill())
