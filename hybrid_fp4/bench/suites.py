"""The benchmark's shapes, written as users write their own."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from hybrid_fp4.api.explain import pose
from hybrid_fp4.api.validate import check_group_count
from hybrid_fp4.core.problem import Problem

_LAYERS = ("7168x16384", "4096x7168", "7168x2048")

_GROUPS = (
    "[80,176,128,72,64,248,96,160]x4096x7168",
    "[40,76,168,72,164,148,196,160]x7168x2048",
    "[192,320]x3072x4096",
    "[128,384]x4096x1536",
)
# Llama 3 8B's joined q, k and v, its down, its gate and up, and its k; Qwen3-32B's o_proj.
_MODEL_LAYERS = (
    "gemm {}x6144x4096",
    "gemm {}x4096x14336",
    "dual_gemm {}x14336x4096",
    "gemm {}x5120x8192",
    "gemm {}x1024x4096",
)
_MODEL_TOKENS = (2, 12, 24, 40, 96, 160, 320, 640, 1536, 4096)

SUITES = {
    "models": [layer.format(m) for m in _MODEL_TOKENS for layer in _MODEL_LAYERS],
    "gemm": [f"128x{layer}" for layer in _LAYERS],
    "dual": [
        f"dual_gemm {sizes}"
        for sizes in ("256x4096x7168", "512x4096x7168", "256x3072x4096", "512x3072x7168")
    ],
    "grouped": [f"grouped_gemm {sizes}" for sizes in _GROUPS],
    "offsets": [f"grouped_gemm {sizes} E={sizes.count(',') + 1}" for sizes in _GROUPS],
    "decode": [f"{m}x{layer}" for layer in _LAYERS for m in (1, 16, 64)],
    "gemv": ["1x7168x16384", "1x4096x7168 L=8", "1x7168x2048 L=4"],
    "large": ["4096x4096x7168"],
    # 1, 32 and 1024 tokens, each sent to 8 experts.
    "moe": [
        f"{op} {8 * tokens}x{layer} E=128"
        for tokens in (1, 32, 1024)
        for op, layer in (("grouped_dual_gemm", "768x2048"), ("grouped_gemm", "2048x768"))
    ],
}

SHORT = [
    *(layer.format(m) for m in (1, 16, 64, 256, 4096) for layer in _MODEL_LAYERS[::2]),
    *SUITES["moe"],
]
"""What `hybrid-fp4 report` times."""

HELD_OUT = [
    # Llama 3, 8B and 70B.
    "1x6144x4096",
    "77x4096x14336",
    "dual_gemm 7x14336x4096",
    "dual_gemm 333x14336x4096",
    "2048x4096x4096",
    "48x10240x8192",
    "12x128256x4096",
    # Qwen2.5-7B, Qwen3-4B and Qwen3-235B.
    "3x3584x18944",
    "1000x4608x3584",
    "dual_gemm 24x9728x2560",
    "200x2560x9728",
    "grouped_dual_gemm 128x1536x4096 E=128",
    "grouped_gemm 4096x4096x1536 E=128",
    # DeepSeek V3 and V2-Lite.
    "2x576x7168",
    "4096x576x7168",
    "16x24576x1536",
    "513x1536x7168",
    "96x32768x512",
    "dual_gemm 1x10944x2048",
    "grouped_gemm 600x2048x1408 E=64",
]
"""Layers of real models that no shipped table holds, to judge the heuristic by."""

_FIT_LAYERS = (
    "gemm {}x4096x4096",
    "gemm {}x8192x28672",
    "dual_gemm {}x18944x3584",
    "gemm {}x2560x2048",
    "gemm {}x512x5120",
    "gemm {}x18432x1024",
    "dual_gemm {}x3584x4096",
)
_FIT_TOKENS = (1, 8, 16, 19, 32, 48, 64, 72, 112, 128, 200, 256, 384, 512, 900, 2560)
FIT = [
    *(
        layer.format(m)
        for first, layer in enumerate(_FIT_LAYERS)
        for m in _FIT_TOKENS[first % 2 :: 2]
    ),
    *(
        f"{op} {rows}x{layer} E={experts}"
        for experts, rows in ((128, 2048), (128, 4096), (128, 16384), (128, 32768), (8, 4096))
        for op, layer in (("grouped_dual_gemm", "768x2048"), ("grouped_gemm", "2048x768"))
    ),
    *(
        f"{op} {rows}x{layer} E={experts}"
        for experts, rows in ((2, 448), (4, 640), (8, 384), (8, 896), (8, 1792), (16, 1280))
        for op, layer in (("grouped_dual_gemm", "1792x4096"), ("grouped_gemm", "6144x2560"))
    ),
]
"""With the other suites, these are what `scripts/fit` times."""

_DECODE_LAYERS = (
    "gemm {}x4096x11008",
    "dual_gemm {}x11008x4096",
    "gemm {}x12288x4096",
    "gemm {}x8192x8192",
    "gemm {}x3072x3072",
    "gemm {}x2048x7168",
    "gemm {}x1280x8192",
    "gemm {}x1024x2048",
    "dual_gemm {}x2048x2048",
    "gemm {}x5120x2048",
    "gemm {}x2048x5632",
    "gemm {}x28672x2048",
    "gemm {}x256x4096",
    "dual_gemm {}x5632x2048",
    "gemm {}x4096x12288",
    "dual_gemm {}x8960x1536",
    "gemm {}x1536x8960",
    "gemm {}x2048x4096",
    "dual_gemm {}x17408x5120",
    "gemm {}x7168x5120",
)
_DECODE_TOKENS = (1, 4, 8, 11, 16, 24, 32, 56, 88, 144)
FIT_DECODE = [
    *(
        layer.format(m)
        for first, layer in enumerate(_DECODE_LAYERS)
        for m in _DECODE_TOKENS[first % 2 :: 2]
    ),
    *(
        f"{op} {rows}x{layer} E={experts}"
        for experts, hidden, inner, all_rows in (
            (128, 2048, 768, (16, 64, 512, 1024)),
            (32, 4096, 1792, (8, 32, 128, 768, 3072)),
            (256, 2048, 512, (8, 128, 1024)),
        )
        for rows in all_rows
        for op, layer in (
            ("grouped_dual_gemm", f"{inner}x{hidden}"),
            ("grouped_gemm", f"{hidden}x{inner}"),
        )
    ),
]
"""The same for few tokens, where the families compete and fixed costs decide."""

CPU_SUITES = {
    "small": [
        "1x512x1024",
        "128x256x512",
        "dual_gemm 64x256x512",
        "grouped_gemm [8,40,16]x256x512",
        "grouped_dual_gemm 64x128x256 E=16",
    ]
}

_SIZES = r"(\d+|\[\d+(?:,\s*\d+)*\])"
_SHAPE = re.compile(rf"(?:([a-z_]+)[\s:]+)?{_SIZES}x{_SIZES}x{_SIZES}(?:[\s:]+([leg])=(\d+))?")


class Job(NamedTuple):
    """One row of the benchmark."""

    suite: str
    problem: Problem
    expert_rows: tuple[int, ...] | None = None
    """Where the shape gives each expert's rows."""
    tokens: int | None = None
    """In the `models` suite, which is drawn against them."""
    with_elementwise: bool = False
    """Whether a plain elementwise kernel follows each call, as in an engine."""


def job_for(suite: str, shape: str, a_format: str, allow_fp8: bool) -> Job:
    """The `models` suite has bf16 activations, and is summarized by bands of tokens."""
    problem = parse_shape(shape, "bf16" if suite == "models" else a_format)
    problem = problem._replace(allow_fp8=allow_fp8)
    if suite == "models":
        m = problem.shapes[0][0]
        band = "up to 16" if m <= 16 else "17 to 256" if m <= 256 else "over 256"
        return Job(f"models, {band}", problem, tokens=m)
    listed = re.search(r"\[(.*?)\]x", shape.lower())
    rows = tuple(map(int, listed[1].split(","))) if listed else ()
    has_rows = problem.form == "experts" and len(rows) == problem.count
    return Job(suite, problem, rows if has_rows else None)


def split_shapes(words: Sequence[str]) -> list[str]:
    """The shapes among a command's words, where the shell has cut unquoted ones at their spaces."""
    shapes: list[str] = []
    for word in words:
        is_unfinished = shapes and re.fullmatch(r"[a-z_]+:?|.*,", shapes[-1], re.IGNORECASE)
        if is_unfinished or (shapes and re.match(r"[a-z]=", word, re.IGNORECASE)):
            shapes[-1] += f" {word}"
        else:
            shapes.append(word)
    return shapes


def parse_shape(text: str, a_format: str = "fp4") -> Problem:
    """The inverse of `str(problem)`. The op may be left out for a plain or grouped GEMM."""
    match = _SHAPE.fullmatch(text.strip().lower())
    if match is None:
        raise ValueError(
            "a shape is '[OP] MxNxK [L=BATCH | E=EXPERTS]', such as 128x4096x7168, "
            f"'dual_gemm 64x512x256' or 'grouped_gemm [8,24]x512x256'; got {text!r}"
        )
    op, *sizes, letter, count = match.groups()
    m, n, k = ([int(size) for size in re.findall(r"\d+", column)] for column in sizes)
    if 0 in (*m, *n, *k, int(count or 1)):
        raise ValueError(f"a shape's sizes must be above zero, got {text!r}")
    if letter == "g":
        check_group_count(len(m) * int(count))
        m *= int(count)
    op = op or ("grouped_gemm" if "[" in text or letter in ("e", "g") else "gemm")
    batch = int(count) if letter == "l" else 1
    problem = pose(op, m, n, k, batch, int(count) if letter == "e" else None, a_format)
    return problem.with_epilogue(out_format="bf16" if a_format == "bf16" else "fp16")
