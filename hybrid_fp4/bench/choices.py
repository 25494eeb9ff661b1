"""The map of the heuristic's choices. `python -m hybrid_fp4.bench.choices` prints its page."""

from tabulate import tabulate

from hybrid_fp4.bench.suites import parse_shape
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.dispatch.plan import choose

TOKENS = (1, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
LAYERS = {"Dense": ("gemm {}x4096x14336", 1), "Experts": ("grouped_dual_gemm {}x768x2048 E=128", 8)}
"""A shape with its rows left open, and the rows of one token."""
MODES = {"W4A16": ("bf16", False), "W4A16 with allow_fp8": ("bf16", True), "W4A4": ("fp4", False)}

_INTRODUCTION = """\
# Which kernel runs

These are the choices of `auto` on a typical card of each architecture, with no tuning table. The
dense layer is Llama 3 8B's down projection, with N = 4096 and K = 14336. The experts are
Qwen3-30B-A3B's gate and up: 128 of them, with N = 768 and K = 2048, of which a token picks 8.
`hybrid-fp4 explain` gives the choice for any other shape, and its reason.

A name holds the family, then the tile as tokens by weight rows. `decode`, `scaled` and `sliced` are
[Triton's](architecture.md#the-triton-kernels), and the rest are PTX. Only the choices for sm_90
rest on [measurements](verification.md) of the card itself. They are an H100's; an H200 gives more
of the fewest tokens to the skinny family.

`scripts/map` writes this page, and a test holds it against the dispatcher.
"""


def problem_for(layer: str, mode: str, tokens: int) -> Problem:
    (shape, picks), (a_format, allow_fp8) = LAYERS[layer], MODES[mode]
    return parse_shape(shape.format(tokens * picks), a_format)._replace(allow_fp8=allow_fp8)


def page() -> str:
    sections = [_INTRODUCTION]
    for layer in LAYERS:
        for mode in MODES:
            rows = []
            for tokens in TOKENS:
                problem = problem_for(layer, mode, tokens)
                kernels = (
                    choose(problem, target, "auto").kernel for target in ARCHITECTURES.values()
                )
                rows.append([tokens, *(kernel.name for kernel in kernels)])
            table = tabulate(rows, ["Tokens", *ARCHITECTURES], "github")
            sections.append(f"## {layer}, {mode}\n\n{table}\n")
    return "\n".join(sections)


if __name__ == "__main__":
    print(page(), end="")
