"""Writes to a state by `torch.distributed`, whose ops return before the values have arrived."""

from typing import Any

from torch.distributed import Work

from hybrid_fp4.nn.state_dict.sync import Link


def push_on_arrival(op: Any, result: Any, links: list[Link]) -> Any:
    """Pushes `links` once the transfer that `op` began is complete, and returns the op's result.

    `result` is a boxed `Work`, or a tuple that ends in one.
    """
    boxed = result[-1] if isinstance(result, tuple) else result
    # NCCL returns no `Work` for a transfer that is queued on the current stream, or batched.
    work = None if boxed is None else Work.unbox(boxed)
    if work is not None and "recv" in op.name():
        # To wait here could hang, since the sender may be waiting for this rank's next call.
        return _Receipt(work, links).boxed()
    if work is not None:
        work.wait()
    for link in links:
        link.push()
        link.expose()  # A batched transfer has not even started, so its values arrive later.
    return result


class _Receipt(Work):
    """Wraps the `Work` of a `recv`, and pushes its links when the caller sees it complete."""

    def __init__(self, work: Work, links: list[Link]) -> None:
        super().__init__()
        self._work, self._links = work, links
        for link in links:
            link.expose()
            # This also keeps the object alive while only torch's C++ refers to it.
            link.receipts = [*(other for other in link.receipts if other.is_pending), self]

    @property
    def is_pending(self) -> bool:
        return bool(self._links)

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        succeeded = self._work.wait(*args, **kwargs)
        self._push()
        return succeeded

    def is_completed(self) -> bool:
        if completed := self._work.is_completed():
            self._push()
        return completed

    def get_future(self) -> Any:
        return self._work.get_future()

    def _source_rank(self) -> int:
        return self._work._source_rank()

    def _push(self) -> None:
        links, self._links = self._links, []
        for link in links:
            link.push()
