"""Finds the linear layers whose `weight` a model's code reads, as in `self.dt_proj.weight @ x`.

It searches the bytecode of the modules' methods, since their source may not be available.
"""

import dis
import functools
import inspect
import itertools
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

METADATA = ("device", "dtype", "is_cuda", "is_meta", "shape")
"""The attributes of a weight that can be read without its values."""
# A constructor may pick the method that `forward` will call.
_ENTRY_POINTS = ("forward", "__call__", "__init__", "generate", "encode", "decode")


def find(model: torch.nn.Module) -> dict[str, bool]:
    """Returns the name of each such layer, and whether it is better left unquantized.

    That is so if a call of the model changes the weight in place, or multiplies by it and never
    calls the layer.
    """
    modules = list(model.named_modules(remove_duplicate=False))
    called = _called_methods({type(module) for _, module in modules})
    found: dict[str, bool] = {}
    for name, module in modules:
        kind: type = type(module)
        for path, methods in _reads_in(kind).items():
            for key in _layers_at(path, name, module):
                found[key] = found.get(key, False) or not called.isdisjoint(methods)
    return found


def _called_methods(kinds: set[type]) -> set[str]:
    """Returns the names of the methods that a call of the model may reach.

    Bytecode does not show which object a name belongs to, so a mention counts for all classes.
    """
    mentions: dict[str, set[str]] = {}
    for kind in kinds:
        for name, method in _methods_of(kind):
            mentions.setdefault(name, set()).update(_names_in(method.__code__))
    called, pending = set(), set(_ENTRY_POINTS)
    while pending:
        called |= pending
        pending = {other for name in pending for other in mentions.get(name, ())} - called
    return called


@functools.cache
def _methods_of(kind: type) -> list[tuple[str, Any]]:
    """Includes the getters of properties, and the overridden methods that `super()` reaches."""
    methods = []
    for base in kind.__mro__:
        for name, member in vars(base).items() if base is not torch.nn.Module else ():
            function = member.fget if isinstance(member, property) else member
            function = getattr(function, "__func__", function)
            if inspect.isfunction(function) and inspect.isfunction(inspect.unwrap(function)):
                methods.append((name, inspect.unwrap(function)))
    return methods


@functools.cache
def _names_in(code: CodeType) -> set[str]:
    """Includes string constants, since they may be passed to `getattr`."""
    names = {*code.co_names, *(value for value in code.co_consts if isinstance(value, str))}
    inner = (value for value in code.co_consts if isinstance(value, CodeType))
    return names.union(*map(_names_in, inner))


def _layers_at(path: str, name: str, module: torch.nn.Module) -> list[str]:
    """Returns the layers that `path` may mean. It starts at `module`, or at some variable."""
    inner = [own for own, _ in module.named_modules(remove_duplicate=False)]
    paths = [path] if path in inner else [own for own in inner if own.endswith(f".{path}")]
    return [f"{name}.{own}".removeprefix(".") for own in paths]


@functools.cache
def _reads_in(kind: type) -> dict[str, set[str]]:
    """Returns, for each path whose weight the class reads, the methods that need real floats."""
    chains_of = {
        name: _attribute_chains(inspect.unwrap(method))
        for name, method in inspect.getmembers_static(kind, inspect.isfunction)
        if "init" not in name.split("_") and method is not getattr(torch.nn.Module, name, None)
    }
    all_chains = set().union(*chains_of.values())
    reads: dict[str, set[str]] = {}
    for name, chains in chains_of.items():
        for chain in chains:
            path, found, rest = f"{chain}.".partition(".weight.")
            if found:
                methods, use = reads.setdefault(path, set()), rest.partition(".")[0]
                # The `data` of an NVFP4 weight is its codes, which would pass for a tensor.
                is_direct = use.endswith("_") or use == "data"
                if is_direct or (use not in METADATA and path not in all_chains):
                    methods.add(name)
    return reads


@functools.cache
def _attribute_chains(method: Callable[..., Any]) -> set[str]:
    """Returns the chains of attributes that the method loads, such as "dt_proj.weight"."""
    steps = (step for step in dis.get_instructions(method) if step.opname != "EXTENDED_ARG")
    runs = itertools.groupby(steps, lambda step: step.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    return {".".join(step.argval for step in run) for is_chain, run in runs if is_chain}
