"""A pass of vLLM's compiler that gives the residual and the RMS norm before a layer to our kernel.

Inductor's kernel would start only once the GEMM before it has ended, and would not let the GEMM
after it start early.
"""

import inspect
import operator
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from vllm import ir
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.config import CompilationMode

from hybrid_fp4.api.op_library import define
from hybrid_fp4.dispatch import helper_kernels
from hybrid_fp4.ptx_kernels import norm

_KEY = "post_grad_custom_post_pass"
_VIEWS = torch.ops.aten.view.default, torch.ops.aten.reshape.default
_LAYERS = "hybrid_fp4.rank_linear", "vllm.moe_forward"  # The second is any MoE layer.

_add_rms_norm = define(
    "add_rms_norm(Tensor x, Tensor residual, Tensor weight, float epsilon) -> (Tensor, Tensor)",
    helper_kernels.add_rms_norm,
    lambda x, residual, weight, epsilon: (x.new_empty(x.shape), x.new_empty(x.shape)),
)


def install(compilation: Any) -> None:
    """Must run before the model is built, which copies the `CompilationConfig`'s passes."""
    earlier = compilation.inductor_compile_config.get(_KEY)
    if compilation.mode == CompilationMode.VLLM_COMPILE and not isinstance(earlier, NormPass):
        compilation.inductor_compile_config[_KEY] = NormPass(earlier)


class NormPass(InductorPass):
    """It comes after vLLM's fusions, which may take a norm for an all-reduce or an FP8 quantizer.

    vLLM has room for one custom pass, so this one first runs the user's, `earlier`.
    """

    def __init__(self, earlier: Any = None) -> None:
        self.earlier = earlier

    def uuid(self) -> str:
        sources = map(inspect.getsource, (sys.modules[__name__], norm))
        return self.hash_source(*sources, str(self.earlier and self.earlier.uuid()))

    def __call__(self, graph: fx.Graph) -> None:
        if self.earlier and self.earlier.is_applicable_for_range(get_pass_context().compile_range):
            self.earlier(graph)
        for node in list(graph.nodes):
            if not (arguments := _addends(node)) or not _suits_kernel(*arguments):
                continue
            if _is_native(node) and any(name.startswith(_LAYERS) for name in _readers(node)):
                _replace(node, arguments)


def _addends(node: fx.Node) -> tuple[Any, ...] | None:
    """The arguments of our op, if the node is the norm of a sum."""
    norms = torch.ops.vllm_ir
    if node.target is norms.fused_add_rms_norm.default:
        arguments = node.args
    elif node.target is norms.rms_norm.default:
        total: Any = node.args[0]
        if total.target is not torch.ops.aten.add.Tensor or total.kwargs:
            return None
        arguments = *total.args, *node.args[1:]
    else:
        return None
    # A fifth argument takes the variance over only a part of the row.
    return arguments[:4] if not node.kwargs and arguments[4:] in ((), (None,)) else None


def _is_native(node: fx.Node) -> bool:
    """Whether the norm would be left to Inductor. `--ir-op-priority` may name another kernel."""
    is_fused = node.target is torch.ops.vllm_ir.fused_add_rms_norm.default
    op = ir.ops.fused_add_rms_norm if is_fused else ir.ops.rms_norm
    return op.get_priority()[:1] in ([], ["native"])


def _suits_kernel(x: Any, residual: Any, weight: Any, epsilon: Any) -> bool:
    if not all(isinstance(node, fx.Node) for node in (x, residual, weight)):
        return False
    x, residual, weight = (node.meta.get("val") for node in (x, residual, weight))
    if not all(isinstance(value, torch.Tensor) for value in (x, residual, weight)):
        return False
    is_alike = x.dtype == residual.dtype == weight.dtype and _is_same(x.shape, residual.shape)
    if not is_alike or not _is_same(x.shape[-1:], weight.shape) or weight.ndim != 1:
        return False
    # Our results are contiguous, but a sum of transposed tensors is transposed.
    if not (x + residual).is_contiguous():
        return False
    return isinstance(epsilon, float) and norm.takes(x.dtype, int(weight.shape[0]))


def _is_same(first: torch.Size, second: torch.Size) -> bool:
    """Sizes may be symbolic, and comparing them must add no guard."""
    return statically_known_true(sym_eq(first, second))


def _readers(node: fx.Node) -> Iterator[str]:
    """The names of the ops that read the norm, or a view of it."""
    for user in node.users:
        if user.target in _VIEWS or (user.target is operator.getitem and user.args[1] == 0):
            yield from _readers(user)
        else:
            # An op that may write to its arguments is the first argument of a wrapper.
            name = str(user.target)
            yield str(user.args[0]) if name.startswith("auto_functionalized") else name


def _replace(node: fx.Node, arguments: tuple[Any, ...]) -> None:
    """vLLM removes the old nodes, once nothing reads them."""
    graph, is_fused = node.graph, node.target is torch.ops.vllm_ir.fused_add_rms_norm.default
    total: Any = node.args[0]
    values = [getattr(argument, "meta", {"val": argument})["val"] for argument in arguments]
    with graph.inserting_before(node):
        ours = graph.call_function(_add_rms_norm, arguments)
        ours.meta["val"] = _add_rms_norm(*values)
        if is_fused:
            node.replace_all_uses_with(ours)
            return
        for index, old in enumerate((node, total)):
            new = graph.call_function(operator.getitem, (ours, index))
            # vLLM tells by these values which nodes share memory, and the views keep theirs.
            new.meta["val"] = old.meta["val"]
            # What reads the sum before this point goes on reading the old node.
            old.replace_all_uses_with(new, lambda user: user > node)
