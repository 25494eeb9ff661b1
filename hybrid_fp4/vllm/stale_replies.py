"""Keeps the ranks' replies in step with the calls in vLLM 0.35, once a reload has been refused.

That executor stops reading at the first rank that reports an error. Every later call would then
get the other ranks' replies to the call before it, and a refused reload could pass for a good one.
"""

from typing import Any

import vllm
from vllm.v1.executor.multiproc_executor import FutureWrapper, MultiprocExecutor


def install() -> None:
    if not vllm.__version__.startswith("0.35."):
        return
    collective_rpc = MultiprocExecutor.collective_rpc

    def call(
        executor: Any,
        method: Any,
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        non_block: bool = False,
        unique_reply_rank: int | None = None,
        *aggregators: Any,
        **named: Any,
    ) -> Any:
        first = executor, method, timeout, args, kwargs
        if non_block or unique_reply_rank is not None:
            return collective_rpc(*first, non_block, unique_reply_rank, *aggregators, **named)
        # The future keeps this iterator, so what is left of it are the queues that were not read.
        queues = executor.response_mqs
        executor.response_mqs = unread = iter(queues)
        try:
            future = collective_rpc(*first, True, None, *aggregators, **named)
        finally:
            executor.response_mqs = queues
        try:
            return future.result()
        except RuntimeError:
            # The next call resolves this first. To wait here would hide the error if a rank hangs.
            FutureWrapper(executor.futures_queue, lambda: [queue.dequeue() for queue in unread])
            raise

    MultiprocExecutor.collective_rpc = call
