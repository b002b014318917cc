"""Runs trainings as joblib jobs, on whichever backend is active."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

JobT = TypeVar("JobT")
ResultT = TypeVar("ResultT")

# A cluster's worker may have several threads, and a seed is global to its process.
_ONE_AT_A_TIME = threading.Lock()


def finished_jobs(
    work: Callable[[JobT], ResultT], jobs: Sequence[JobT], n_jobs: int | None
) -> Iterator[ResultT]:
    """The result of `work` for each job, in the order in which they finish."""
    # Importing joblib changes the environment.
    from joblib import Parallel, delayed, effective_n_jobs
    from joblib.parallel import get_active_backend

    calls = [delayed(_alone)(work, job) for job in jobs]
    if get_active_backend()[0].supports_return_generator:
        yield from Parallel(n_jobs, return_as="generator_unordered", batch_size=1)(calls)
        return
    # Ray's backend returns only whole lists, so it gets a round at a time.
    with Parallel(n_jobs) as parallel:
        width = effective_n_jobs(n_jobs)
        for start in range(0, len(calls), width):
            yield from parallel(calls[start : start + width])


def _alone(work: Callable[[JobT], ResultT], job: JobT) -> ResultT:
    with _ONE_AT_A_TIME:
        return work(job)
