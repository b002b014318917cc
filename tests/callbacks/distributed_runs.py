"""Runs that are the same with one process and with two. Run as a module, it uses `ddp`."""

import json
from pathlib import Path

import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset

from tests.callbacks import runs


class FailsInOneProcess(nn.Linear):
    def forward(self, inputs):
        outputs = super().forward(inputs)
        return (outputs,) if torch.distributed.get_rank() else outputs


class Unpacks(runs.Classifier):
    def forward(self, inputs):
        outputs = self.quantum(inputs)
        return self.head(outputs[0] if isinstance(outputs, tuple) else outputs).squeeze(-1)


class Even(runs.Classifier):
    """Batches of four rows over all processes, which Lightning's own sampler would shuffle."""

    def train_dataloader(self):
        rows, processes = runs.loader().dataset, self.trainer.world_size
        sampler = DistributedSampler(rows, processes, self.global_rank, shuffle=False)
        return DataLoader(rows, 4 // processes, sampler=sampler)

    def val_dataloader(self):
        return runs.loader(seed=1, batch_size=4 // self.trainer.world_size)


class Uneven(runs.Classifier):
    """The first process validates on `split` of the 12 rows, and the second on the rest."""

    def __init__(self, split):
        super().__init__()
        self.split = split
        self.allow_zero_length_dataloader_with_multiple_devices = split == 12

    def val_dataloader(self):
        rows = range(self.split, 12) if self.global_rank else range(self.split)
        return DataLoader(Subset(runs.loader(12, seed=1).dataset, rows), 4)


def even(devices, strategy="auto"):
    torch.manual_seed(0)
    monitor = runs.quiet(max_samples=10, stop_on_plateau=True)
    trainer = runs.trainer(
        monitor,
        EarlyStopping("qmetric/edqfs", min_delta=100, patience=2),
        ModelCheckpoint(every_n_train_steps=3),
        devices=devices,
        strategy=strategy,
        max_epochs=9,
        accumulate_grad_batches=2,
        enable_checkpointing=True,
        logger=True,
        default_root_dir=f"even-{devices}",
    )
    trainer.fit(Even())
    return monitor.report


def main():
    reports = {"even": even(2, "ddp")}
    torch.manual_seed(0)
    models = {"failing": Unpacks(FailsInOneProcess(2, 1)), "uneven": Uneven(9), "empty": Uneven(12)}
    for name, model in models.items():
        monitor = runs.quiet(layers=["quantum"])
        trainer = runs.trainer(monitor, devices=2, strategy="ddp", use_distributed_sampler=False)
        trainer.fit(model, runs.loader(), runs.loader() if name == "failing" else None)
        reports[name] = monitor.report
        torch.save(model.state_dict(), f"{name}-{trainer.global_rank}.pt")
    texts = {name: report.model_dump_json() for name, report in reports.items()}
    Path(f"rank-{trainer.global_rank}.json").write_text(json.dumps(texts))


if __name__ == "__main__":
    main()
