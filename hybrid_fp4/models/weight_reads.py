"""Linear layers whose `weight` the model's own code reads, as in `self.dt_proj.weight @ x`."""

import dis
import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any, Self

import torch

from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.nn import Linear

_METADATA = ("device", "dtype", "is_cuda", "is_meta", "shape")
# A constructor may pick the method that `forward` will call.
_ENTRY_POINTS = ("forward", "__call__", "__init__", "generate", "encode", "decode")


def find(model: torch.nn.Module) -> dict[str, bool]:
    """The names of such layers. True for one that is better left unquantized, since a call of the
    model changes its weight in place, or multiplies by it in place of a call."""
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
    """The names that a call of the model may reach. Which object a name belongs to is not known,
    so a name that any class mentions counts for all."""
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
    """With the getters of properties, and the overridden methods that `super()` reaches."""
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
    """Strings count too, since they may go to `getattr`."""
    names = {*code.co_names, *(value for value in code.co_consts if isinstance(value, str))}
    inner = (value for value in code.co_consts if isinstance(value, CodeType))
    return names.union(*map(_names_in, inner))


def _layers_at(path: str, name: str, module: torch.nn.Module) -> list[str]:
    """A path that does not start at the module itself starts at a variable, such as a loop's."""
    inner = [own for own, _ in module.named_modules(remove_duplicate=False)]
    paths = [path] if path in inner else [own for own in inner if own.endswith(f".{path}")]
    return [f"{name}.{own}".removeprefix(".") for own in paths]


@functools.cache
def _reads_in(kind: type) -> dict[str, set[str]]:
    """For each path whose weight the class reads, the methods that need it in floats."""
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
                if is_direct or (use not in _METADATA and path not in all_chains):
                    methods.add(name)
    return reads


@functools.cache
def _attribute_chains(method: Callable[..., Any]) -> set[str]:
    """Such as "dt_proj.weight". They come from the bytecode, since there may be no source file."""
    steps = (one for one in dis.get_instructions(method) if one.opname != "EXTENDED_ARG")
    runs = itertools.groupby(steps, lambda one: one.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    return {".".join(one.argval for one in run) for is_chain, run in runs if is_chain}


@dataclass(frozen=True, eq=False, repr=False)
class ReadableWeight(NVFP4Tensor):
    """Also passes for a float tensor, by dequantizing itself whenever it is used as one."""

    dtype: torch.dtype

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        target = args[0] if args else (kwargs or {}).get("tensor")
        if name.endswith("_") and not name.endswith("__") and isinstance(target, cls):
            raise _cannot_change(name)
        keywords = {name: _as_floats(value) for name, value in (kwargs or {}).items()}
        return function(*_as_floats(args), **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self.__dataclass_fields__:
            raise AttributeError(name)
        if name.endswith("_"):
            raise _cannot_change(name)
        return getattr(self.data if name in _METADATA else _as_floats(self), name)

    def __matmul__(self, other: Any) -> torch.Tensor:
        return _as_floats(self) @ _as_floats(other)

    def __mul__(self, other: Any) -> torch.Tensor:
        return _as_floats(self) * _as_floats(other)

    def __truediv__(self, other: Any) -> torch.Tensor:
        return _as_floats(self) / _as_floats(other)

    def __add__(self, other: Any) -> torch.Tensor:
        return _as_floats(self) + _as_floats(other)

    def __sub__(self, other: Any) -> torch.Tensor:
        return _as_floats(self) - _as_floats(other)

    __rmul__, __radd__ = __mul__, __add__

    def __getitem__(self, index: Any) -> torch.Tensor:
        return _as_floats(self)[index]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return _as_floats(self).to(*args, **kwargs)


def _cannot_change(method: str) -> UnsupportedError:
    return UnsupportedError(f"the model calls {method} on an NVFP4 weight, which cannot change")


def _as_floats(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_as_floats, value))
    return value.dequantize(value.dtype) if isinstance(value, ReadableWeight) else value


class ReadableLinear(Linear):
    """Its weight reports the type of the one that it replaced, and follows the model's casts."""

    def __init__(
        self, weight: NVFP4Tensor, bias: torch.Tensor | None, dtype: torch.dtype, **options: Any
    ) -> None:
        super().__init__(weight, bias, **options)
        self._dtype = dtype

    @property
    def weight(self) -> NVFP4Tensor:
        return ReadableWeight(self.codes, self.block_scales, self.global_scale, self._dtype)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self._dtype = fn(torch.empty(0, dtype=self._dtype)).dtype
        return super()._apply(fn, recurse)


class Fp32Linear(ReadableLinear):
    """Stands for a layer that a 16-bit model keeps in fp32, since its results may overflow fp16.

    T5 casts the input of such a layer only if its weight is a real tensor, so this does it itself.
    """

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.to(self._dtype))


def linear_for(
    module: Any, weight: NVFP4Tensor, is_read: bool, in_fp32: bool = False, **options: Any
) -> Linear:
    """What takes the place of a `torch.nn.Linear`."""
    bias = None if module.bias is None else module.bias.to(weight.device)
    if is_read:
        kind = Fp32Linear if in_fp32 else ReadableLinear
        return kind(weight, bias, module.weight.dtype, **options)
    return Linear(weight, bias, **options)
