"""Compiled kernels on disk. A damaged entry is a miss, and a read-only folder only costs time."""

import contextlib
import hashlib
from collections.abc import Callable

from hybrid_fp4.core.cache import cache_directory, write_atomically

_DIGEST_BYTES = hashlib.sha256().digest_size


def cached(key: str, produce: Callable[[], bytes]) -> bytes:
    path = cache_directory() / "kernels" / hashlib.sha256(key.encode()).hexdigest()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(content).digest() == digest:
            return content
    content = produce()
    with contextlib.suppress(OSError):
        write_atomically(path, hashlib.sha256(content).digest() + content)
    return content
