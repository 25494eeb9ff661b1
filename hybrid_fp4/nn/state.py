"""State dicts in ModelOpt's names, which load whole or not at all."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch

from hybrid_fp4.core.errors import describe
from hybrid_fp4.core.tensor import own_copy
from hybrid_fp4.nn import stored
from hybrid_fp4.nn.attributes import GuardedModule
from hybrid_fp4.nn.projection import Projection
from hybrid_fp4.nn.views import has_memory, mirrored

State = Mapping[str, Any]

# The key under which each projection's codes last went into a state that did not hold them yet.
_first_keys: weakref.WeakKeyDictionary[Projection, str] = weakref.WeakKeyDictionary()


def load_whole(
    module: torch.nn.Module, state_dict: State, strict: bool = True, assign: bool = False
) -> Any:
    """torch's `load_state_dict`, which copies as it goes, after finding whatever would stop it."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a mapping, got {describe(state_dict)}")
    own = {key: getattr(value, "shape", None) for key, value in module.state_dict().items()}
    faults = [f"{key} is missing" for key in own if strict and key not in state_dict]
    of_layers: set[str] = set()
    for name, layer in module.named_modules(remove_duplicate=False):
        if isinstance(layer, StoredLayer):
            prefix = name and f"{name}."
            faults += layer.faults_in(state_dict, prefix, assign)
            of_layers.update(layer.stored_keys(prefix))
    for key, value in state_dict.items():
        if key in of_layers:
            continue
        if key not in own:
            faults += [f"{key} is unexpected"] if strict else []
        elif (shape := own[key]) is not None:
            faults += _shape_faults(key, value, shape)
    if faults := list(dict.fromkeys(faults)):
        more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise RuntimeError(f"nothing was loaded: {'; '.join(faults[:5])}{more}")
    return torch.nn.Module.load_state_dict(module, state_dict, strict, assign)


class StoredLayer(GuardedModule):
    """Saves and loads the matrices of its projections."""

    load_state_dict = load_whole

    def matrix_prefixes(self, prefix: str) -> dict[Projection, list[str]]:
        """For each projection, what the keys of each of its matrices start with."""
        raise NotImplementedError

    def stored_keys(self, prefix: str) -> list[str]:
        starts = self.matrix_prefixes(prefix).values()
        return [start + part for several in starts for start in several for part in stored.PARTS]

    def faults_in(self, state: State, prefix: str, assign: bool) -> list[str]:
        """Codes mean nothing without their scales, so `state` holds all of the layer or none."""
        if not any(key in state for key in self.stored_keys(prefix)):
            return []
        faults = []
        for projection, starts in self.matrix_prefixes(prefix).items():
            parts, (rows, k) = _parts(projection, starts, state), projection.weight.shape[-2:]
            for key, part in ((start + part, part) for start in starts for part in parts):
                try:
                    stored.check_part(part, key, state[key], rows, k)
                except KeyError:
                    faults.append(f"{key} is missing")
                except (TypeError, ValueError) as error:
                    faults.append(str(error))
            if not faults and not assign:
                faults += _graph_faults(projection, starts, state)
        for key, parameter in self._parameters_by_key(prefix).items():
            if key in state:
                faults += _shape_faults(key, state[key], parameter.shape)
        return faults

    def _parameters_by_key(self, prefix: str) -> dict[str, torch.nn.Parameter]:
        return {prefix + name: value for name, value in self.named_parameters(recurse=False)}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        is_repeat = False
        for projection, starts in self.matrix_prefixes(prefix).items():
            is_repeat = _is_repeat(projection, starts[0] + stored.CODES, destination)
            for start, matrix in zip(starts, projection.stored_matrices(is_repeat), strict=True):
                destination.update({start + part: tensor for part, tensor in matrix.items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if is_repeat and not keep_vars:
            for key, parameter in self._parameters_by_key(prefix).items():
                destination[key] = mirrored(parameter, {})

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        assign = local_metadata.get("assign_to_params_buffers", False)
        if faults := self.faults_in(state_dict, prefix, assign):
            error_msgs += faults
            return
        for projection, starts in self.matrix_prefixes(prefix).items():
            parts = _parts(projection, starts, state_dict)
            if starts[0] + stored.CODES not in state_dict:
                missing_keys += [start + part for start in starts for part in parts]
                continue
            matrices = [{part: state_dict[start + part] for part in parts} for start in starts]
            joined = stored.join(matrices, stacked=len(projection.weight.shape) == 3)
            (projection.hold if assign else projection.overwrite)(*joined)
        taken = set(self.stored_keys(prefix))
        rest = {key: value for key, value in state_dict.items() if key not in taken}
        for key in self._parameters_by_key(prefix) if assign else ():
            if torch.is_tensor(rest.get(key)):
                rest[key] = own_copy(rest[key])
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def _is_repeat(projection: Projection, key: str, state: State) -> bool:
    """Whether `state` holds the projection under another key, as when a model uses it twice."""
    weight = projection.current_weight()
    if not has_memory(weight):
        return False
    first_key = _first_keys.get(projection, key)
    first = None if first_key == key else state.get(first_key)
    if type(first) is torch.Tensor and first.data_ptr() == weight.data.data_ptr():
        return True
    _first_keys[projection] = key
    return False


def _graph_faults(projection: Projection, starts: list[str], state: State) -> list[str]:
    if not projection.is_in_a_graph():
        return []
    by_row = any(state[start + stored.GLOBAL_SCALE].numel() != 1 for start in starts)
    keys = [start + stored.INPUT_SCALE for start in starts]
    offered = torch.tensor([float(state[key]) for key in keys]) if keys[0] in state else None
    if change := projection.lost_on_graphs(by_row, offered):
        return [
            f"the state of {starts[0]}{stored.CODES} {change}, which the CUDA graph that captured "
            "this NVFP4 layer would not follow; load with assign=True, and capture again"
        ]
    return []


def _shape_faults(key: str, value: Any, shape: torch.Size) -> list[str]:
    if getattr(value, "shape", None) == shape:
        return []
    return [f"{key} must be {list(shape)}, got {describe(value)}"]


def _parts(projection: Projection, starts: list[str], state: State) -> tuple[str, ...]:
    """A projection that has no input scales takes those of the state."""
    offered = any(start + stored.INPUT_SCALE in state for start in starts)
    return stored.PARTS if offered or projection.input_scale is not None else stored.PARTS[:-1]
