"""Shares work among ``torch.get_num_threads()`` threads.

They are plain Python threads, and the kernel releases the GIL. Numba's own threading layers would
not do: one aborts after a fork, one when two threads call at once, and one is seldom installed.
"""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A pool for each process, as threads do not survive a fork. It starts them only on demand."""
    return ThreadPoolExecutor(1024, thread_name_prefix="flowkit")


def parallel_map(function: Callable[[int], T], items: Sequence[int]) -> list[T]:
    """``[function(item) for item in items]``, with the calling thread as one of the workers."""
    waiting, results = iter(items), {}

    def work() -> None:
        try:
            for item in waiting:
                results[item] = function(item)
        finally:
            list(waiting)  # After an error or Ctrl-C, leave the other threads nothing to start.

    threads = min(torch.get_num_threads(), len(items))
    helpers = [_pool(os.getpid()).submit(work) for _ in range(threads - 1)]
    work()
    for helper in helpers:
        helper.result()
    return [results[item] for item in items]
