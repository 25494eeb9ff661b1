"""A model's perplexity on a text file, in bf16, W4A16 and W4A4."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hybrid_fp4 as fp4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--windows", type=int, default=8)
parser.add_argument("--window-tokens", type=int, default=1024)
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
text = " ".join(options.text.read_text(encoding="utf-8").split())
tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt", verbose=False)
wanted = options.windows * options.window_tokens
if tokens.input_ids.numel() < wanted:
    parser.error(f"the text has {tokens.input_ids.numel()} tokens, and the windows need {wanted}")
windows = tokens.input_ids[0, :wanted].view(options.windows, 1, -1).to(device)

for name, activations in (("bf16", None), ("W4A16", "16bit"), ("W4A4", "fp4")):
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
    if activations:
        fp4.quantize_model(model, activations=activations)
    with torch.inference_mode():
        losses = torch.stack([model(window, labels=window).loss for window in windows])
    print(f"{name:6}{losses.mean().exp():.2f}", flush=True)
