"""Finds the gated MLPs of a model, and makes each run its gate, up and activation as one GEMM."""

import copy
import operator
from typing import Any

import torch
from torch import fx
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul, SiluAndMulWithClamp
from vllm.model_executor.layers.linear import MergedColumnParallelLinear

from hybrid_fp4.core.epilogue import Activation, ClampedSwiGLU
from hybrid_fp4.vllm.linear_method import HybridFp4Linear


def fuse_gated_mlps(model: torch.nn.Module) -> None:
    """Must run before loading. The merged layer then gives half as many columns as it did."""
    for mlp in list(model.modules()):
        for name, layer in list(mlp.named_children()):
            if _has_two_halves(layer) and (path := _activation_after(mlp, name)):
                method: Any = layer.quant_method
                method.activation = _as_ours(mlp.get_submodule(path))
                # Models share one activation module among their layers, so it is not changed.
                mlp.set_submodule(path, torch.nn.Identity())


def _has_two_halves(layer: Any) -> bool:
    if not isinstance(layer, MergedColumnParallelLinear):
        return False
    if not isinstance(layer.quant_method, HybridFp4Linear):
        return False
    # A subclass with a forward of its own may do anything with the result.
    is_plain = type(layer).forward is MergedColumnParallelLinear.forward and not (
        layer.gather_output or layer.skip_bias_add or layer.padding_size
    )
    widths = layer.output_partition_sizes
    return is_plain and len(widths) == 2 and widths[0] == widths[1]


def _as_ours(module: Any) -> Activation | None:
    if type(module) is SiluAndMul:
        return "silu"
    if type(module) is GeluAndMul:
        return "gelu_tanh" if module.approximate == "tanh" else "gelu"
    if type(module) is SiluAndMulWithClamp and module.swiglu_limit > 0:
        return ClampedSwiGLU(module.swiglu_limit, module.alpha, module.beta)
    return None


def _activation_after(mlp: torch.nn.Module, name: str) -> str | None:
    """Returns the path of the activation, if it reads the layer's result and nothing else does.

    Names alone would not do: Falcon-H1 scales the gate between the two, and Zamba2 adds to both.
    """
    if not _holds_activation(mlp) or (graph := _trace(mlp)) is None:
        return None

    def calls(target: Any) -> list[fx.Node]:
        return [node for node in graph.nodes if (node.op, node.target) == ("call_module", target)]

    if len(calls(name)) != 1:
        return None
    readers = list(calls(name)[0].users)
    if mlp.get_submodule(name).return_bias:
        if any(reader.target is not operator.getitem for reader in readers):
            return None
        readers = [user for item in readers for user in item.users]
    if len(readers) != 1 or calls(readers[0].target) != readers:
        return None
    path = str(readers[0].target)
    return path if _as_ours(mlp.get_submodule(path)) else None


def _holds_activation(module: torch.nn.Module) -> bool:
    return any(_as_ours(inner) for inner in module.modules() if inner is not module)


def _trace(mlp: torch.nn.Module) -> fx.Graph | None:
    try:
        # The copy takes any attribute that the forward assigns.
        return _Tracer(mlp).trace(copy.copy(mlp))
    except Exception:
        # A forward that branches on its input, or calls a kernel itself, can fail in any way.
        return None


class _Tracer(fx.Tracer):
    def __init__(self, mlp: Any) -> None:
        super().__init__()
        # vLLM's transformers back end rewrites the forward, and binds it to the instance.
        self.function = mlp.forward.__func__

    def create_args_for_root(self, root_fn: Any, *others: Any, **named: Any) -> Any:
        return super().create_args_for_root(self.function, *others, **named)

    def is_leaf_module(self, m: torch.nn.Module, module_qualified_name: str) -> bool:
        """That back end also wraps the activation, so such a wrapper is traced through."""
        return not _holds_activation(m)
