"""The examples run, and links lead somewhere."""

import re

import pytest

import hybrid_fp4 as fp4
from tests.support.checkpoints import tiny_model, tiny_tokenizer
from tests.support.helpers import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_in(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples_in, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    names = {}
    for example in examples_in(page):
        exec(example, names)
        assert "assert" in example or names["y"].isfinite().all()


@pytest.fixture
def small_chat_model(tmp_path):
    """A folder that has the hub name of the scripts' model, so that they download nothing."""
    folder = tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct"
    tiny_tokenizer().save_pretrained(folder)
    tiny_model("llama", eos_token_id=None).save_pretrained(folder)
    return {"cwd": tmp_path, "PYTHONPATH": ROOT, "HF_HUB_OFFLINE": 1}


def test_the_chat_script(small_chat_model):
    answer = run_python(ROOT / "examples/quantize_and_chat.py", "w3 w4", **small_chat_model)
    assert re.fullmatch(r"(w\d+\s+){20}", answer)


def test_the_perplexity_script(small_chat_model, tmp_path):
    (tmp_path / "text").write_text(" ".join(f"w{index}" for index in range(128)))
    runs = ["bf16", "W4A16", "W4A4", "mse", "calibrated", "allow_fp8"]
    options = (
        "text",
        "--windows",
        2,
        "--window-tokens",
        64,
        "--calibration",
        "text",
        "--runs",
        *runs,
    )
    report = run_python(ROOT / "examples/perplexity.py", *options, **small_chat_model).split()
    assert report[::2] == runs
    assert len(set(report[1:10:2])) == 5


def test_the_lora_script(small_chat_model, tmp_path):
    (tmp_path / "text").write_text(" ".join(f"w{index % 16}" for index in range(128)))
    options = ["text", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--merge", "--steps", 4]
    options += ["--window-tokens", 32, "--held-out", 1, "--learning-rate", 0.01]
    report = run_python(ROOT / "examples/finetune_lora.py", *options, **small_chat_model)
    before, after, merged, _ = map(float, re.findall(r"[\d.]+", report))
    assert after < before / 2 and merged == pytest.approx(after, rel=0.03)


def test_every_public_name_is_documented():
    text = (ROOT / "docs/api.md").read_text() + (ROOT / "docs/models.md").read_text()
    assert [name for name in fp4.__all__ + fp4.nn.__all__ if name not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
