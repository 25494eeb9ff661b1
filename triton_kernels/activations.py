"""The activations of `core/epilogue.py` and their derivatives, in fp32.

They clamp with `tl.where`, since `tl.minimum` and `tl.maximum` would hide a NaN.
"""

import triton
import triton.language as tl


@triton.jit
def activate(x: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    name: tl.constexpr = spec.epilogue.activation
    if name == "silu":
        x *= tl.sigmoid(x)
    elif name == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif name == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u).
        x *= tl.sigmoid(1.5957691216057308 * x * (1.0 + 0.044715 * x * x))
    elif name == "relu":
        x = tl.where(x < 0.0, 0.0, x)
    elif name == "relu2":
        x = tl.where(x < 0.0, 0.0, x * x)
    elif name == "clamped_swiglu":
        limit: tl.constexpr = spec.epilogue.parameters[0]
        alpha: tl.constexpr = spec.epilogue.parameters[1]
        x = tl.where(x > limit, limit, x)
        x *= tl.sigmoid(alpha * x)
    else:
        tl.static_assert(name == "identity", "unknown activation")
    return x


@triton.jit
def up_factor(up: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    if spec.epilogue.activation == "clamped_swiglu":
        limit: tl.constexpr = spec.epilogue.parameters[0]
        beta: tl.constexpr = spec.epilogue.parameters[2]
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + beta
    return up


@triton.jit
def slope(x: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The derivative of `activate`. It is 0 at ReLU's kink, and unclamped at a clamp's limit."""
    name: tl.constexpr = spec.epilogue.activation
    if name == "silu":
        result = _swish_slope(x, x)
    elif name == "gelu":
        density = 0.3989422804014327 * tl.exp(-0.5 * x * x)
        result = 0.5 * (1.0 + tl.erf(x * 0.7071067811865476)) + x * density
    elif name == "gelu_tanh":
        linear, square = 1.5957691216057308 * x, 0.044715 * x * x
        result = _swish_slope(linear * (1.0 + square), linear * (1.0 + 3.0 * square))
    elif name == "relu":
        result = tl.where(x <= 0.0, 0.0, 1.0)
    elif name == "relu2":
        result = tl.where(x <= 0.0, 0.0, 2.0 * x)
    else:
        tl.static_assert(name == "clamped_swiglu", "unknown activation")
        limit: tl.constexpr = spec.epilogue.parameters[0]
        alpha: tl.constexpr = spec.epilogue.parameters[1]
        result = tl.where(x > limit, 0.0, _swish_slope(alpha * x, alpha * x))
    return result


@triton.jit
def up_slope(up: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    result = tl.full(up.shape, 1.0, tl.float32)
    if spec.epilogue.activation == "clamped_swiglu":
        limit: tl.constexpr = spec.epilogue.parameters[0]
        result = tl.where(tl.abs(up) > limit, 0.0, result)
    return result


@triton.jit
def _swish_slope(inner: tl.tensor, x_times_inner_slope: tl.tensor) -> tl.tensor:
    """The derivative of `x * sigmoid(inner(x))`."""
    share = tl.sigmoid(inner)
    return share + x_times_inner_slope * (share * (1.0 - share))
