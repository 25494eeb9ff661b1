"""Kernels with thread-block clusters, on a part of a GPU that may be too small for them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from hybrid_fp4.core.errors import ClusterTooLargeError
from hybrid_fp4.core.kernel import Runner
from hybrid_fp4.core.operands import Operands


class ClusterFallback:
    """Runs a kernel, or the best one with smaller clusters where its own do not fit.

    Each call decides anew, since one stream may belong to a green context and the next have the
    whole GPU.
    """

    def __init__(self, preferred: Runner, load_smaller: Callable[[], Runner]) -> None:
        self.preferred: Any = preferred
        self._smaller: Callable[[], Any] = functools.cache(load_smaller)

    def __call__(self, groups: Sequence[Operands]) -> None:
        try:
            self.preferred(groups)
        except ClusterTooLargeError:
            self._smaller()(groups)

    def start(self, words: list[int]) -> None:
        try:
            self.preferred.start(words)
        except ClusterTooLargeError:
            self._smaller().start(words)
