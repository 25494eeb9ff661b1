"""A model's perplexity on a text file, in bf16 and quantized in several ways."""

import argparse
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import hybrid_fp4 as fp4
from hybrid_fp4.core.cost_model import CONSTANTS

RUNS = {
    "bf16": None,
    "W4A16": {},
    "W4A4": {"activations": "fp4"},
    "allow_fp8": {"allow_fp8": True},
    "mse": {"method": "mse"},
    "calibrated": {"method": "mse"},
    "W4A4_scaled": {"activations": "fp4"},
    "W4A4_calibrated": {"activations": "fp4", "method": "mse"},
}
CALIBRATED = {"calibrated", "W4A4_scaled", "W4A4_calibrated"}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--runs", nargs="*", choices=RUNS, default=["bf16", "W4A16", "W4A4"])
parser.add_argument("--exports", nargs="+", default=[], help="NVFP4 checkpoints of the model")
parser.add_argument("--windows", type=int, default=8)
parser.add_argument("--window-tokens", type=int, default=1024)
parser.add_argument("--calibration", type=Path, help="another text, for the runs that calibrate")
parser.add_argument("--calibration-windows", type=int, default=2)
options = parser.parse_args()
if CALIBRATED.isdisjoint(options.runs) == bool(options.calibration):
    parser.error(f"--calibration goes together with the runs {', '.join(sorted(CALIBRATED))}")

# A small model's layers are faster on the exact kernels. This private constant makes every layer of
# the allow_fp8 run round on Hopper, which is the worst case.
CONSTANTS["sm_90"]["wgmma"].fp8_prepass = -1e6

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(options.model)


def windows_of(path: Path, count: int) -> list[torch.Tensor]:
    text = " ".join(path.read_text(encoding="utf-8-sig").split())
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids
    wanted = count * options.window_tokens
    if tokens.numel() < wanted:
        parser.error(f"{path} has {tokens.numel()} tokens, and the windows need {wanted}")
    return list(tokens[0, :wanted].view(count, 1, -1).to(device))


def report(name: str, model: torch.nn.Module) -> None:
    with torch.inference_mode():
        losses = torch.stack([model(window, labels=window).loss for window in windows])
    print(f"{name:16} {losses.mean().exp():.2f}", flush=True)


windows = windows_of(options.text, options.windows)
for name in CALIBRATED if options.calibration else ():
    RUNS[name]["calibration"] = windows_of(options.calibration, options.calibration_windows)

for name in options.runs:
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
    report(name, model if RUNS[name] is None else fp4.quantize_model(model, **RUNS[name]))

for name in options.exports:
    settings = AutoConfig.from_pretrained(name).quantization_config
    is_w4a16 = settings.get("quant_algo") == "W4A16_NVFP4"
    report(name, fp4.load_model(name, activations="16bit" if is_w4a16 else "fp4"))
