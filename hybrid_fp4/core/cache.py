"""Where the library keeps files between processes, and how it writes them."""

import os
import uuid
from pathlib import Path


def cache_directory() -> Path:
    chosen = os.environ.get("HYBRID_FP4_CACHE")
    if chosen:
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "hybrid_fp4"


def write_atomically(path: Path, content: bytes) -> None:
    """Writes a file so that another process sees either the old content or all of the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
