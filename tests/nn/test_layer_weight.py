"""Code that takes an NVFP4 layer for a `torch.nn.Linear` works, or its error names the layer."""

import io

import pytest
import torch
import transformers
from transformers.pytorch_utils import prune_linear_layer

import hybrid_fp4 as fp4
from tests.support.checkpoints import TOKENS, logits, reloaded, tiny_model
from tests.support.helpers import assert_same_bits
from tests.support.layers import HIDDEN, INNER, random_linear


def with_nvfp4_head(family="llama", **options):
    return fp4.quantize_model(tiny_model(family, **options), ignore=[])


def test_a_weight_tells_its_size_type_and_place():
    model, plain = with_nvfp4_head(), tiny_model("llama")
    for cast in (torch.float16, torch.bfloat16):
        ours, theirs = (each.to(cast).lm_head.weight for each in (model, plain))
        for name in ("shape", "ndim", "dtype", "device", "is_cpu", "is_cuda", "is_meta"):
            assert getattr(ours, name) == getattr(theirs, name), name
        for name in ("size", "dim", "numel"):
            assert getattr(ours, name)() == getattr(theirs, name)(), name
        assert (ours.size(-1), ours.requires_grad) == (64, False)


def test_compiled_code_may_ask_too():
    head = with_nvfp4_head().lm_head

    def call(x):
        return head(x.to(head.weight.dtype).view(-1, head.weight.size(1)))

    x = torch.randn(2, 64)
    assert torch.equal(torch.compile(call, fullgraph=True, backend="eager")(x), call(x))


def test_a_layer_that_replaced_nothing_has_no_type_to_tell():
    with pytest.raises(AttributeError, match="NVFP4 layer Linear"):
        _ = random_linear("16bit", "cpu").weight.dtype


def test_a_weight_is_saved_as_a_plain_nvfp4_tensor():
    weight, file = random_linear("16bit", "cpu").weight, io.BytesIO()
    torch.save(weight, file)
    with torch.serialization.safe_globals([fp4.NVFP4Tensor]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert (type(loaded), loaded.shape) == (fp4.NVFP4Tensor, (INNER, HIDDEN))
    assert_same_bits(loaded, weight)


def tie_again(model):
    model.config.tie_word_embeddings = True
    model.tie_weights()


@pytest.mark.parametrize(
    "use",
    [
        tie_again,
        lambda model: prune_linear_layer(model.lm_head, torch.arange(4)),
        lambda model: torch.nn.init.zeros_(model.lm_head.weight),
        lambda model: model.lm_head.weight.T,
        lambda model: setattr(model.lm_head.weight, "data", torch.zeros(128, 64)),
    ],
)
def test_what_needs_floats_names_the_layer(use):
    model = with_nvfp4_head()
    before = logits(model)
    with pytest.raises(AttributeError, match="NVFP4 layer lm_head"):
        use(model)
    assert torch.equal(logits(model), before)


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
