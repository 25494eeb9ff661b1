"""Turns a text file into the windows of tokens that calibration runs."""

from pathlib import Path
from typing import Any

import transformers

from hybrid_fp4.core.arithmetic import ceil_div

_WINDOW_TOKENS = 512
# Few texts have more characters to a token, so an excerpt of this length fills a window.
_EXCERPT_CHARACTERS = 8 * _WINDOW_TOKENS


def read_text(path: Path) -> str:
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"the calibration text {path} is not UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise OSError(f"cannot read the calibration text {path}: {error.strerror}") from None
    if not text.strip():
        raise ValueError(f"the calibration text {path} is empty")
    return text


def windows_of(text: str, folder: Path, config: Any, most_tokens: int) -> list[list[int]]:
    """Returns windows from all over the text, each between the tokenizer's special tokens.

    Those matter, since many models have their largest activations at the first token.
    """
    config, tokenizer = config.get_text_config(), _tokenizer(folder)
    positions = getattr(config, "max_position_embeddings", None) or 0
    # RoBERTa counts its positions from 2, and some models give -1 for no limit.
    length = min(_WINDOW_TOKENS, most_tokens, positions - 2 if positions > 2 else most_tokens)
    count = most_tokens // length
    step = max(len(text) // count, _EXCERPT_CHARACTERS)
    excerpts = [text[start : start + _EXCERPT_CHARACTERS] for start in range(0, len(text), step)]
    encoded = tokenizer(excerpts, add_special_tokens=False, verbose=False).input_ids
    tokens = [token for excerpt in encoded for token in excerpt]
    if not tokens:
        raise ValueError(f"the tokenizer of {folder} finds no token in the calibration text")
    if max(tokens) >= (vocabulary := getattr(config, "vocab_size", None) or len(tokenizer)):
        raise ValueError(
            f"the tokenizer of {folder} gives the token {max(tokens)}, "
            f"and the model has only {vocabulary}"
        )
    before, after = _special_tokens(tokenizer)
    size = max(length - len(before) - len(after), 1)
    if len(tokens) > count * size:
        starts = [index * (len(tokens) // count) for index in range(count)]
    else:
        starts = [index * size for index in range(ceil_div(len(tokens), size))]
    return [before + tokens[start : start + size] + after for start in starts]


def _tokenizer(folder: Path) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each kind of tokenizer fails in its own way.
        raise ValueError(
            f"calibration needs a tokenizer, and none loads from {folder}: {error}"
        ) from error
    # Where the files are missing, transformers may build a tokenizer with no words.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ValueError(f"calibration needs a tokenizer, and {folder} has none")
    return tokenizer


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Returns what the tokenizer puts before a text, and after it."""
    sample = tokenizer("a", return_special_tokens_mask=True)
    own = [index for index, is_added in enumerate(sample.special_tokens_mask) if not is_added]
    return (sample.input_ids[: own[0]], sample.input_ids[own[-1] + 1 :]) if own else ([], [])
