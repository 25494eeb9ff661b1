"""Keeps a write-through tensor and a layer's buffer equal.

An op on the tensor first pulls the layer's values, and afterwards pushes what it wrote, so compiled
code and captured graphs see the write too. A write through the raw address, as from `data_ptr()`,
runs no op. So a link whose address was given out becomes pending: it is flushed at the layer's next
eager use, and when it is deleted.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from hybrid_fp4.core import private
from hybrid_fp4.core.scale_layout import from_blocked, to_blocked

PendingLinks = dict[int, Callable[[], "Link | None"]]
"""References to a layer's links that may have been written through a raw address, by id."""


def flush_all(pending: PendingLinks, buffer: torch.Tensor) -> None:
    if not runs_eagerly(buffer):
        return
    for key in list(pending):
        reference = pending.pop(key, None)
        if link := reference and reference():
            link.flush()


def runs_eagerly(tensor: torch.Tensor) -> bool:
    """Whether ops on the tensor run now, and become part of no trace or captured graph."""
    return not private.ops_are_intercepted() and not is_captured(tensor)


def is_captured(tensor: torch.Tensor) -> bool:
    """Whether a CUDA graph is now recording the ops on the tensor."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class Link:
    """Connects a tensor to a layer. `values` is the layer's memory, and writes call `notify`."""

    def __init__(
        self, values: torch.Tensor, pending: PendingLinks, notify: Callable[[], None] | None
    ) -> None:
        self.values, self._pending, self._notify = values, pending, notify
        self._is_exposed = False
        self.receipts: list[Any] = []
        """The `torch.distributed` transfers that write to `values` in the background."""

    def pull(self) -> None:
        """Updates `values` from the layer."""

    def push(self) -> None:
        """Gives all of `values` to the layer."""
        if self._notify:
            self._notify()

    def expose(self) -> None:
        """Notes that the address of `values` was given out, so they may change with no op."""
        self._is_exposed = True
        self._pending[id(self)] = weakref.ref(self)

    def flush(self) -> None:
        """Gives the layer whatever was written through that address."""
        self.push()

    # The function is bound here, since at exit the name `sys` may be gone before this object is.
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not self._is_exposed or is_finalizing():
            return
        if runs_eagerly(self.values):
            self._pending.pop(id(self), None)
            self.flush()
        else:  # A trace must not record the flush, so the link stays alive until the next one.
            self._pending[id(self)] = lambda: self


class Mirror(Link):
    """A link whose `values` are a copy of `target`, the layer's memory."""

    def __init__(
        self, target: torch.Tensor, pending: PendingLinks, notify: Callable[[], None] | None = None
    ) -> None:
        self._is_exposed = False  # `__del__` runs even if there is no memory for the copy.
        self._target = target
        self._last_seen: torch.Tensor | None = None
        with torch.inference_mode(False):
            super().__init__(self._read().clone(), pending, notify)

    def pull(self) -> None:
        if not any(receipt.is_pending for receipt in self.receipts):
            self._refresh()

    def _refresh(self) -> None:
        self.flush()
        self.values.copy_(self._read())
        self._remember()

    def push(self) -> None:
        self._write_to_layer(self.values)
        self._remember()

    def expose(self) -> None:
        if self._last_seen is None:
            self._last_seen = self.values.clone()
        super().expose()

    def flush(self) -> None:
        """Writes only the values that changed here, since the layer may have loaded newer ones."""
        if self._last_seen is not None:
            now = self.values.clone()
            self._write_to_layer(now.where(now != self._last_seen, self._read()))
            self._last_seen = now

    def _write_to_layer(self, values: torch.Tensor) -> None:
        with torch.inference_mode(self._target.is_inference()):
            self._write(values)
        # Other mirrors watch the version counter, which torch leaves alone in `__torch_dispatch__`.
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
    """Mirrors one matrix's block scales: row-major bytes here, and 128x4 order in `target`."""

    def __init__(
        self, target: torch.Tensor, rows: int, columns: int, pending: PendingLinks
    ) -> None:
        self._shape, self._version = (rows, columns), private.version_of(target)
        super().__init__(target, pending)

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
