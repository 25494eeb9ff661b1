"""transformers' methods count, resize and generate with an NVFP4 head."""

import pytest
import torch
import transformers

import hybrid_fp4 as fp4
from tests.support.checkpoints import TOKENS, reloaded, tiny_model, with_nvfp4_head


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_parameters_and_bytes_are_counted(family, tmp_path):
    plain, model = tiny_model(family), with_nvfp4_head(family)
    for counted in (model, reloaded(model, tmp_path)):
        for options in ({}, {"exclude_embeddings": True}):
            assert counted.num_parameters(**options) == plain.num_parameters(**options)
    trainable = sum(tensor.numel() for tensor in model.parameters() if tensor.requires_grad)
    assert model.num_parameters(only_trainable=True) == trainable
    stored = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert stored <= model.get_memory_footprint() < plain.get_memory_footprint()


@pytest.mark.parametrize("family", ["llama", "phi"])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("size", [None, 128, 120, 150])
def test_resizing_keeps_the_old_tokens(family, tied, size, tmp_path):
    model = with_nvfp4_head(family, tie_word_embeddings=tied)
    tokens = TOKENS % 120
    before = model(tokens).logits
    model.resize_token_embeddings(size)
    model.tie_weights()
    after, kept = model(tokens).logits, min(size or 128, 128)
    assert after.shape[-1] == model.config.vocab_size == model.lm_head.out_features == (size or 128)
    assert torch.equal(after[..., :kept], before[..., :kept])
    if size == 150:
        # transformers gives new tokens the mean of the old ones' weights.
        assert (after[..., 128:] - before.mean(-1, keepdim=True)).abs().max() < 0.05
    assert model.lm_head.weight.dtype == torch.float16
    assert torch.equal(reloaded(model, tmp_path)(tokens).logits, after)


def test_resizing_a_model_whose_embeddings_stay_tied():
    sizes = {"vocab_size": 128, "d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 1}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval()
    before = fp4.quantize_model(model, ignore=[])(TOKENS, decoder_input_ids=TOKENS).logits
    model.resize_token_embeddings(140)
    assert model.encoder.embed_tokens.weight is model.shared.weight
    after = model(TOKENS, decoder_input_ids=TOKENS).logits
    assert after.shape[-1] == 140
    assert torch.equal(after[..., :128], before)


def test_ways_to_generate():
    model = with_nvfp4_head(eos_token_id=None)
    prompt = TOKENS[:1, :4]
    wanted = model.generate(prompt, max_new_tokens=4)
    for options in ({"assistant_model": with_nvfp4_head()}, {"prompt_lookup_num_tokens": 2}):
        assert torch.equal(model.generate(prompt, max_new_tokens=4, **options), wanted)
    assert model.generate(prompt, max_new_tokens=4, num_beams=2).shape == wanted.shape
