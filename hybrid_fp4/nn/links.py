"""What keeps a watched tensor and a layer's buffer in step.

An op on the tensor pulls the layer's values first, and pushes what it wrote afterwards, so compiled
code and captured graphs follow too. A write through the raw address runs no op. Once the address
has been given out, the link is therefore settled at the layer's next eager use, and when it dies.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from hybrid_fp4.core import private
from hybrid_fp4.core.scale_layout import from_blocked, to_blocked

Unsettled = dict[int, Callable[[], "Link | None"]]
"""References to a layer's links that may have been written unseen, by their ids."""


def settle_all(unsettled: Unsettled, buffer: torch.Tensor) -> None:
    for key in list(unsettled) if is_quiet(buffer) else ():
        reference = unsettled.pop(key, None)
        if link := reference and reference():
            link.settle()


def is_quiet(tensor: torch.Tensor) -> bool:
    """Whether ops on it just run now, and become part of no trace or captured graph."""
    return not private.ops_are_intercepted() and not is_captured(tensor)


def is_captured(tensor: torch.Tensor) -> bool:
    """Whether a CUDA graph is now recording the ops on it."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class Link:
    """For `values` that are the layer's own memory. It only tells the layer of writes."""

    def __init__(
        self, values: torch.Tensor, unsettled: Unsettled, notify: Callable[[], None] | None
    ) -> None:
        self.values, self._unsettled, self._notify = values, unsettled, notify
        self._is_exposed = False
        self.receipts: list[Any] = []
        """The transfers that write to `values` in the background."""

    def pull(self) -> None:
        """Brings `values` up to date."""

    def push(self) -> None:
        """Hands the layer all of `values`."""
        if self._notify:
            self._notify()

    def expose(self) -> None:
        """From now on, `values` may be written unseen."""
        self._is_exposed = True
        self._unsettled[id(self)] = weakref.ref(self)

    def settle(self) -> None:
        """Hands the layer whatever was written unseen."""
        self.push()

    def __del__(self) -> None:
        if not self._is_exposed or sys.is_finalizing():
            return
        if is_quiet(self.values):
            self._unsettled.pop(id(self), None)
            self.settle()
        else:
            self._unsettled[id(self)] = lambda: self


class Mirror(Link):
    """For `values` that are a copy of `target`, which is the layer's memory."""

    def __init__(
        self, target: torch.Tensor, unsettled: Unsettled, notify: Callable[[], None] | None = None
    ) -> None:
        self._is_exposed = False  # `__del__` runs even if there is no memory for the copy.
        self._target = target
        self._last_seen: torch.Tensor | None = None
        with torch.inference_mode(False):
            super().__init__(self._read().clone(), unsettled, notify)

    def pull(self) -> None:
        if not any(receipt.is_pending for receipt in self.receipts):
            self._refresh()

    def _refresh(self) -> None:
        self.settle()
        self.values.copy_(self._read())
        self._remember()

    def push(self) -> None:
        self._hand_over(self.values)
        self._remember()

    def expose(self) -> None:
        if self._last_seen is None:
            self._last_seen = self.values.clone()
        super().expose()

    def settle(self) -> None:
        """Only values that changed count, since the layer may have been given newer ones."""
        if self._last_seen is not None:
            now = self.values.clone()
            self._hand_over(now.where(now != self._last_seen, self._read()))
            self._last_seen = now

    def _hand_over(self, values: torch.Tensor) -> None:
        with torch.inference_mode(self._target.is_inference()):
            self._write(values)
        # Other mirrors go by the count of writes, which torch skips inside a `__torch_dispatch__`.
        torch.autograd.graph.increment_version(self._target)
        super().push()

    def _remember(self) -> None:
        if self._last_seen is not None:
            self._last_seen = self.values.clone()

    def _read(self) -> torch.Tensor:
        return self._target

    def _write(self, values: torch.Tensor) -> None:
        self._target.copy_(values)


class ScaleMirror(Mirror):
    """The bytes of one matrix's block scales: row-major here, and in 128x4 order in `target`."""

    def __init__(self, target: torch.Tensor, rows: int, columns: int, unsettled: Unsettled) -> None:
        self._shape, self._version = (rows, columns), private.version_of(target)
        super().__init__(target, unsettled)

    def push(self) -> None:
        super().push()
        self._version = private.version_of(self._target)

    def _refresh(self) -> None:
        """Changing the layout is slow, so it is skipped if torch has counted no write since."""
        if self._version is None or self._version != private.version_of(self._target):
            super()._refresh()
            self._version = private.version_of(self._target)

    def _read(self) -> torch.Tensor:
        return from_blocked(self._target, *self._shape).view(torch.uint8)

    def _write(self, values: torch.Tensor) -> None:
        self._target.copy_(to_blocked(values).view(self._target.dtype))
