"""What each process of the distributed test runs, in a module that is quick to import."""

import pytest
import torch.distributed as dist

from tests.metrics.cases import CASES

# The rows that rank 0 gets; rank 1 gets the others.
SPLITS = (0, 3, 12)


def measure_on_rank(rank, store):
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=2)
    for name, case in CASES.items():
        for split in SPLITS:
            metric = case.build()
            # The second round checks that gathering left each rank its own share only.
            for rounds in (1, 2):
                for batch in case.data.tensor_split([split])[rank].split(5):
                    for arguments in case.calls(batch) or [(None,)]:
                        metric.update(*arguments)
                expected = float(case.reference(case.data.repeat(rounds, 1)))
                assert float(metric.compute()) == pytest.approx(expected, rel=1e-9, abs=0), name
    dist.barrier()  # or torch 2.6 can hang in the teardown
    dist.destroy_process_group()
