"""Layers that hold frozen NVFP4 weights."""

from hybrid_fp4.nn.experts import Experts
from hybrid_fp4.nn.linear import Linear
from hybrid_fp4.nn.mlp import GatedMLP
from hybrid_fp4.nn.sharding import shard

__all__ = ["Experts", "GatedMLP", "Linear", "shard"]
