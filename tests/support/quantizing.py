"""Runs `hybrid-fp4 quantize` on tiny checkpoints."""

import torch

from hybrid_fp4 import cli
from tests.support.checkpoints import tiny_model, tiny_tokenizer

WORDS = [index * 7 % 128 for index in range(48)]
BATCH = torch.tensor([WORDS])
"""What the tiny tokenizer makes of `TEXT`."""
TEXT = " ".join(f"w{word}" + "\n" * (word % 5 == 0) for word in WORDS)
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size_mlp": 64}


def saved_source(folder, kind="llama", **options):
    """Also writes `TEXT` beside the folder, as text.txt."""
    tiny_model(kind, **options).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    (folder.parent / "text.txt").write_text(TEXT)
    return folder


def w4a4_flags(source):
    return "--activations", "fp4", "--calibration", source.parent / "text.txt"


def run_quantize(*arguments):
    return cli.main(["quantize", *map(str, arguments)])


def quantized(source, out, *flags):
    assert run_quantize(source, out, *flags) == 0
    return out


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
