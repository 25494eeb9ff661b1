"""Launch descriptions: all that a call does on the GPU, as plain data.

A description depends on the problem alone, so it is made once. Addresses enter as `Word`s.
The driver and the tests' PTX interpreter both run these descriptions.
"""

from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from hybrid_fp4.ptx_kernels.runtime.structs import Member, Struct, layout_of


@dataclass(frozen=True)
class Source:
    """A file under `csrc`, whose one kernel is named as the file is, and its macros."""

    file: str
    defines: tuple[tuple[str, int | str], ...] = ()
    members: tuple[Member, ...] = ()
    """Where the host puts each member of the kernel's `Params`. The compiler asserts them."""

    @property
    def entry(self) -> str:
        return PurePosixPath(self.file).stem


@dataclass(frozen=True)
class Launch:
    """One kernel launch on a one-dimensional grid. The kernel takes `params` by value."""

    source: Source
    blocks: int
    threads: int
    params: Struct
    smem_bytes: int = 0
    cluster: int = 1
    use_pdl: bool = False
    """Programmatic dependent launch: the kernel orders itself with `griddepcontrol.wait`."""
    smem_carveout: int | None = None
    """The percentage of the most shared memory that an SM should set aside, the rest being L1. With
    None, a launch that starts early inherits the split of the launch before it."""

    def __post_init__(self) -> None:
        source = replace(self.source, members=layout_of(self.params).members)
        object.__setattr__(self, "source", source)


@dataclass(frozen=True)
class Program:
    """The launches of one call, and the size of the uninitialized buffer that they share."""

    launches: tuple[Launch, ...]
    scratch_bytes: int = 0
