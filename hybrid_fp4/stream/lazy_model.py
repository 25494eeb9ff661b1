"""A transformers model on the meta device, whose tensors are read only while they are needed."""

import contextlib
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from hybrid_fp4.hf import experts, key_checks, model_config, private, renaming
from hybrid_fp4.stream.source import Weights


class LazyModel:
    """Checks, from the files' headers alone, that they hold each of the model's tensors.

    Here a "key" is what the files call a tensor, and a "name" is what the model calls it.
    """

    def __init__(self, config: Any, weights: Weights, device: torch.device) -> None:
        self.weights, self.device = weights, device
        self.model = model = _build(config, weights)
        self._empty: dict[str, torch.Tensor] = model.state_dict(keep_vars=True)
        modules = dict(model.named_modules())
        self._layouts = {
            name: layout for name in modules if (layout := experts.layout_of(modules[name]))
        }
        self._destinations = renaming.destinations_of(weights.keys, model, self._layouts)
        self.keys_of: dict[str, list[str]] = {}
        """The keys that make each of the model's tensors."""
        self.expert_keys: dict[str, dict[tuple[int, str], str]] = {}
        """For experts that are stored one by one, the key of each expert and projection."""
        for key, destination in self._destinations.items():
            self._add(key, destination)
        for name in self.expert_keys:
            self._add_experts(name)
        key_checks.refuse_missing(model, self.keys_of, ())
        self.unknown_keys = [key for key in weights.keys if key not in self._destinations]
        self._ties: dict[str, str] = model.all_tied_weights_keys
        self._stored_tie = {self._ties[name]: name for name in self._ties if name in self.keys_of}

        self.blocks = {name: self.names_in(name) for name in _repeated_blocks(model)}
        """The names of the tensors in each decoder layer, or other block that is repeated."""
        units = [*self.blocks.values(), *([name] for name in self._empty)]
        self.largest_bytes = max(sum(self._empty[name].nbytes for name in unit) for unit in units)
        """The size of the largest block or embedding, which is the measure for all buffers."""

    def names_in(self, module: str) -> list[str]:
        return list(self.model.get_submodule(module).state_dict(prefix=module and f"{module}."))

    def is_stored_as_it_is(self, name: str) -> bool:
        keys = self.keys_of.get(name, ())
        return len(keys) == 1 and self._destinations[keys[0]] == renaming.Destination((name,))

    def is_tied(self, name: str) -> bool:
        return name in self._ties or name in self._ties.values()

    @contextlib.contextmanager
    def loaded(self, names: Collection[str]) -> Iterator[None]:
        """Gives these tensors their values, on the device, until the context ends."""
        stored = {name: self._stored_name(name) for name in names}
        needed = [name for name in dict.fromkeys(stored.values()) if name in self.keys_of]
        # A conversion may fill further tensors, as when it splits a fused one.
        filled = {
            target
            for name in needed
            for key in self.keys_of[name]
            for target in self._destinations[key].targets
        }
        before = {name: self._get(name) for name in {*names, *needed, *filled} & self._empty.keys()}
        try:
            self._load(needed)
            for name, origin in stored.items():
                self._set(name, self._get(origin))
            yield
        finally:
            for name, tensor in before.items():
                self._set(name, tensor)

    def _stored_name(self, name: str) -> str:
        """Of tensors that are tied, the files may hold any one."""
        root = self._ties.get(name, name)
        if name in self.keys_of or root in self.keys_of:
            return name if name in self.keys_of else root
        return self._stored_tie.get(root, name)

    def _load(self, names: Iterable[str]) -> None:
        converted: set[str] = set()
        for name in names:
            empty, owner = self._empty[name], name.rpartition(".")[0]
            if self.is_stored_as_it_is(name):
                self._set(name, self.weights.read(*self.keys_of[name]).to(self.device, empty.dtype))
            elif owner in self.expert_keys:
                self._set(name, torch.empty_like(empty, device=self.device))
                stacks = self._layouts[owner].stacks_of(self.model.get_submodule(owner))
                for key in self.keys_of[name]:
                    part: Any = self._destinations[key].part
                    stacks[part[1]][part[0]] = self.weights.read(key)
            else:
                converted.update(self.keys_of[name])
        if converted:
            state = {key: self.weights.read(key) for key in converted}
            private.load_converted(self.model, state, renaming.extra_rules(self.model), self.device)

    def _get(self, name: str) -> torch.Tensor:
        owner, _, own = name.rpartition(".")
        return getattr(self.model.get_submodule(owner), own)

    def _set(self, name: str, tensor: torch.Tensor) -> None:
        owner, _, own = name.rpartition(".")
        if isinstance(self._empty[name], torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        setattr(self.model.get_submodule(owner), own, tensor)

    def _add(self, key: str, destination: renaming.Destination) -> None:
        self.weights.check(key)
        for name in destination.targets:
            if name in self._layouts and destination.part:
                self.expert_keys.setdefault(name, {})[destination.part] = key
                continue
            keys = self.keys_of.setdefault(name, [])
            if destination == renaming.Destination((name,)):
                self._require_shape(key, self._empty[name].shape)
                if keys:
                    raise ValueError(f"the checkpoint holds {name} twice, as {keys[0]} and {key}")
            keys.append(key)

    def _add_experts(self, name: str) -> None:
        layout, left = self._layouts[name], dict(self.expert_keys[name])
        container = next(iter(left.values())).rsplit(".", 3)[0]
        stacks = layout.stacks_of(self.model.get_submodule(name))
        for parameter, projections in layout.parameters.items():
            keys = self.keys_of[f"{name}.{parameter}"] = []
            for projection in projections:
                for index in range(len(stacks[projection])):
                    if (key := left.pop((index, projection), None)) is None:
                        raise ValueError(f"the checkpoint lacks {container}.{index}.{projection}")
                    self._require_shape(key, stacks[projection].shape[1:])
                    keys.append(key)
        if left:
            raise ValueError(f"the checkpoint's config has no expert for {min(left.values())}")

    def _require_shape(self, key: str, shape: torch.Size) -> None:
        if (found := self.weights.shape(key)) != list(shape):
            raise ValueError(f"{key} must be {list(shape)}, as the config says, got {found}")


def _build(config: Any, weights: Weights) -> Any:
    """Gives each tensor the type that `from_pretrained` would."""
    model_class, config = model_config.model_class(config, weights.keys)
    options = model_config.constructor_options(model_class, weights.keys)
    try:
        model = private.empty_model(model_class, config, weights.dtype, **options)
    except Exception as error:  # A bad value in a config fails wherever it is first used.
        raise ValueError(
            f"transformers cannot build {model_class.__name__} from config.json: {error!r}"
        ) from error
    patterns = [glob.replace("*", ".*") for glob in private.fp32_globs(model, weights.dtype)]
    for name, tensor in model.state_dict(keep_vars=True).items():
        if any(re.search(pattern, name) for pattern in patterns):
            tensor.data = tensor.data.float()
    return model.eval().requires_grad_(False)


def _repeated_blocks(module: torch.nn.Module, prefix: str = "") -> Iterator[str]:
    """Yields the members of the outermost lists of modules."""
    for name, child in module.named_children():
        is_listed = isinstance(module, torch.nn.ModuleList)
        if is_listed and not isinstance(child, (torch.nn.ModuleList, torch.nn.ModuleDict)):
            yield prefix + name
        else:
            yield from _repeated_blocks(child, f"{prefix}{name}.")
