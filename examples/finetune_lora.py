"""Trains a LoRA adapter on a model in NVFP4, and prints the perplexity of held-out text."""

import argparse
from pathlib import Path

import peft
import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import hybrid_fp4 as fp4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, nargs="?", default=Path(__file__).with_name("alice.txt"))
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--learning-rate", type=float, default=5e-4)
parser.add_argument("--window-tokens", type=int, default=256)
parser.add_argument("--held-out", type=int, default=8, help="the last windows, for the perplexity")
parser.add_argument("--save", type=Path, metavar="FOLDER", help="where to save the adapter")
parser.add_argument("--merge", action="store_true", help="also merge, and then quantize again")
options = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
text = " ".join(options.text.read_text(encoding="utf-8-sig").split())
tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
count = len(tokens) // options.window_tokens
if not 0 < options.held_out < count:
    parser.error(f"--held-out must be above 0 and below the text's {count} windows")
windows = torch.tensor(tokens[: count * options.window_tokens], device=device).view(count, 1, -1)
training, held_out = windows[: -options.held_out], windows[-options.held_out :]


@torch.no_grad()
def report(title: str, model: torch.nn.Module) -> None:
    losses = torch.stack([model.eval()(window, labels=window).loss for window in held_out])
    print(f"{title:17}{losses.mean().exp():.2f}", flush=True)


model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
fp4.quantize_model(model)
report("before", model)

model = peft.get_peft_model(
    model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
)
trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
optimizer = torch.optim.AdamW(trained, options.learning_rate)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, options.steps)
order = torch.randperm(len(training))
for step in trange(options.steps, leave=False, disable=None):
    window = training[order[step % len(order)]]
    model(window, labels=window, use_cache=False).loss.backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
report("after", model)
if options.save:
    model.save_pretrained(options.save)

if options.merge:
    report("merged", model := model.merge_and_unload())
    report("quantized again", fp4.quantize_model(model))
