"""Code that takes an NVFP4 layer for a `torch.nn.Linear` works, or its error names the layer."""

import io

import pytest
import torch
from transformers.pytorch_utils import prune_linear_layer

import hybrid_fp4 as fp4
from tests.support.checkpoints import logits, tiny_model, with_nvfp4_head
from tests.support.helpers import assert_same_bits
from tests.support.layers import HIDDEN, INNER, random_linear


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
