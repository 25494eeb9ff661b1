"""Sizes past the limits are refused at once, and caches stay bounded."""

import functools

import pytest
import torch
from torch.overrides import TorchFunctionMode

import hybrid_fp4 as fp4
from hybrid_fp4.bench.suites import parse_shape
from hybrid_fp4.core.memo import Memo
from hybrid_fp4.core.scale_layout import blocked_size


@pytest.mark.parametrize(
    ("sizes", "options", "words"),
    [
        ((1, 1, 2**20 + 16), {}, "K must"),
        ((2**30 + 1, 1, 16), {}, "rows of a"),
        ((1, 2**29, 16), {"batch": 3}, "N, over the whole stack"),
        ((1, 1, 16), {"batch": 2**20 + 1}, "length of a stack"),
        ((2**18, 1, 2**20), {}, "values of a"),
        ((1, 2**18, 2**20), {}, "values of the weights"),
        ((2**19, 2**19, 16), {}, "values of the output"),
    ],
)
def test_a_larger_product_is_refused(sizes, options, words):
    with pytest.raises(ValueError, match=words):
        fp4.explain("gemm", *sizes, **options)


def test_nothing_is_allocated_first():
    """The tensors are views of a few bytes, and any copy or result would need terabytes."""
    x = torch.zeros(1, 16, dtype=torch.float16)
    with pytest.raises(ValueError, match="at most"):
        fp4.quantize(x.expand(2**38, 16))
    with pytest.raises(ValueError, match="at most"):
        fp4.gemm(x.expand(2**30, 16), fp4.quantize(x.expand(4096, 16)))


def floats(*shape):
    return torch.zeros(()).expand(shape)


def nvfp4(*shape):
    *stack, rows, k = shape
    byte = torch.zeros((), dtype=torch.uint8)
    scales = byte.view(torch.float8_e4m3fn).expand(*stack, blocked_size(rows, k // 16))
    return fp4.NVFP4Tensor(byte.expand(*stack, rows, k // 2), scales, torch.ones(()))


def with_input(layer, *shape, picks=None):
    inputs = [floats(*shape)]
    if picks is not None:
        inputs += [torch.zeros((), dtype=torch.int32).expand(shape[0], picks)]
        inputs += [floats(shape[0], picks)]
    return functools.partial(layer, *inputs)


def linear(n, k, activations="16bit"):
    return fp4.nn.Linear(nvfp4(n, k), activations=activations)


def experts(width):
    return fp4.nn.Experts(nvfp4(1, 16, 16), nvfp4(1, 16, 16), nvfp4(1, width, 16))


def gpumode_operand(count):
    byte = torch.zeros((), dtype=torch.uint8)
    return byte.expand(1, 32, count), byte.expand(32, 4, 1, 4, 1, count)


def gpumode_gemm():
    codes, scales = gpumode_operand(2**30)
    data = codes, codes, None, None, scales, scales, floats(1, 1, 2**30)
    return functools.partial(fp4.gpumode.gemm, data)


def gpumode_groups():
    codes, scales = gpumode_operand(2**19)
    data = [(codes, codes, floats(1, 1, 2**19))], None, [(scales, scales)], None
    return functools.partial(fp4.gpumode.grouped_gemm, data)


def model_with_a_long_last_layer():
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(2**20 + 16, 1))
    return functools.partial(fp4.quantize_model, model)


TOO_LARGE = {
    "a stack of nothing": lambda: functools.partial(fp4.quantize, floats(2**30, 0, 0)),
    "rows of nothing": lambda: functools.partial(fp4.quantize, floats(2**40, 0)),
    "a stack for one weight": lambda: functools.partial(
        fp4.gemm, nvfp4(2**30, 0, 16), nvfp4(1, 16)
    ),
    "a range of sizes": lambda: functools.partial(fp4.explain, "grouped_gemm", range(2**40), 8, 16),
    "copies of a group": lambda: functools.partial(parse_shape, "1x16x16 G=9999999999"),
    "a layer's weight": lambda: functools.partial(fp4.nn.Linear, nvfp4(2**30, 2**20)),
    "experts' weights": lambda: functools.partial(fp4.nn.Experts, *[nvfp4(8, 2**20, 2**20)] * 3),
    "rows to cast": lambda: with_input(linear(1, 64), 2**30 + 1, 64),
    "an output after quantizing": lambda: with_input(linear(4096, 16, "fp4"), 2**30, 16),
    "an MLP's second product": lambda: with_input(
        fp4.nn.GatedMLP(linear(16, 16), linear(16, 16), linear(4096, 16)), 2**30, 16
    ),
    "picks": lambda: with_input(experts(16), 2**28, 16, picks=8),
    "experts' second product": lambda: with_input(experts(4096), 2**24, 16, picks=8),
    "tokens with no pick": lambda: with_input(experts(4096), 2**30, 16, picks=0),
    "a GPU MODE batch": gpumode_gemm,
    "GPU MODE groups": gpumode_groups,
    "a model's last layer": model_with_a_long_last_layer,
}


class Budget(TorchFunctionMode):
    """Fails a call that begins to copy a huge tensor, or that makes many calls to torch."""

    calls = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        self.calls += 1
        assert self.calls < 1000
        if function.__name__ in ("bfloat16", "clone", "float", "new_empty", "reshape", "unbind"):
            assert arguments[0].numel() < 2**30
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_limit_is_checked_before_the_work(name):
    call = TOO_LARGE[name]()
    with pytest.raises(ValueError, match="at most"), Budget():
        call()


def test_a_model_with_a_layer_past_the_limits_is_left_whole():
    call = model_with_a_long_last_layer()
    with pytest.raises(ValueError, match=r"1\.weight must have at most"):
        call()
    assert type(call.args[0][0]) is torch.nn.Linear


@pytest.mark.parametrize("k", [0, 16])
def test_the_longest_stack_of_nothing_takes_no_work(k):
    with Budget():
        stack = fp4.quantize(torch.empty(2**20, 0, k))
        assert stack.dequantize().shape == (2**20, 0, k)
        assert fp4.gemm(stack, nvfp4(3, k)).shape == (2**20, 0, 3)
        assert fp4.gemm(stack, stack, bias=torch.ones(0)).shape == (2**20, 0, 0)


def test_a_memo_stays_within_its_capacity():
    memo = Memo(capacity=10)
    for key in range(100):
        assert memo.store(key, -key, size=3) == memo[key] == -key
        assert len(memo) <= 3
