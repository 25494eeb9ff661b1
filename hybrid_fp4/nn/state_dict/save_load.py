"""The hooks by which torch saves and loads a layer. A layer loads completely or not at all."""

import itertools
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from hybrid_fp4.core.errors import describe
from hybrid_fp4.core.tensor import own_copy
from hybrid_fp4.nn.attributes import GuardedModule
from hybrid_fp4.nn.projection import FLOATS, Projection
from hybrid_fp4.nn.state_dict import modelopt
from hybrid_fp4.nn.state_dict.views import has_memory, mirrored

State = Mapping[str, Any]

# The first key that each projection's codes got in the latest state, by which `_is_repeat` finds
# them there.
_first_keys: weakref.WeakKeyDictionary[Projection, str] = weakref.WeakKeyDictionary()


def load_atomically(
    module: torch.nn.Module, state_dict: State, strict: bool = True, assign: bool = False
) -> Any:
    """`load_state_dict` that first looks for every error, since torch's copies as it goes."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a mapping, got {describe(state_dict)}")
    own = {key: getattr(value, "shape", None) for key, value in module.state_dict().items()}
    errors = [f"{key} is missing" for key in own if strict and key not in state_dict]
    layer_keys: set[str] = set()
    for name, layer in module.named_modules(remove_duplicate=False):
        if isinstance(layer, StateDictLayer):
            prefix = name and f"{name}."
            errors += layer.errors_in(state_dict, prefix, assign)
            layer_keys.update(layer.stored_keys(prefix))
    for key, value in state_dict.items():
        if key in layer_keys:
            continue
        if key not in own:
            errors += [f"{key} is unexpected"] if strict else []
        elif (shape := own[key]) is not None:
            errors += _shape_errors(key, value, shape)
    if errors := list(dict.fromkeys(errors)):
        more = f"; and {len(errors) - 5} more" if len(errors) > 5 else ""
        raise RuntimeError(f"nothing was loaded: {'; '.join(errors[:5])}{more}")
    return torch.nn.Module.load_state_dict(module, state_dict, strict, assign)


class StateDictLayer(GuardedModule):
    """A layer whose projections are saved and loaded in ModelOpt's format."""

    load_state_dict = load_atomically

    def matrix_prefixes(self, prefix: str) -> dict[Projection, list[str]]:
        """Returns, for each projection, the key prefix of each of its matrices."""
        raise NotImplementedError

    def stored_keys(self, prefix: str) -> list[str]:
        starts = itertools.chain(*self.matrix_prefixes(prefix).values())
        return [start + part for start in starts for part in modelopt.PARTS]

    def errors_in(self, state: State, prefix: str, assign: bool) -> list[str]:
        """Lists what is wrong with this layer's part of `state`.

        Codes mean nothing without their scales, so `state` must hold all of the layer or none.
        """
        if not any(key in state for key in self.stored_keys(prefix)):
            return []
        errors = []
        for projection, starts in self.matrix_prefixes(prefix).items():
            parts, (rows, k) = _parts(projection, starts, state), projection.weight.shape[-2:]
            for start, part in itertools.product(starts, parts):
                key = start + part
                try:
                    modelopt.check_part(part, key, state[key], rows, k)
                except KeyError:
                    errors.append(f"{key} is missing")
                except (TypeError, ValueError) as error:
                    errors.append(str(error))
                    if part == modelopt.CODES and getattr(state[key], "dtype", None) in FLOATS:
                        errors[-1] += f": {self._title()} cannot load a weight in floats"
            if not errors and not assign:
                errors += _graph_errors(projection, starts, state)
        for key, parameter in self._parameters_by_key(prefix).items():
            if key in state:
                errors += _shape_errors(key, state[key], parameter.shape)
        return errors

    def _parameters_by_key(self, prefix: str) -> dict[str, torch.nn.Parameter]:
        return {prefix + name: value for name, value in self.named_parameters(recurse=False)}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        is_repeat = False
        for projection, starts in self.matrix_prefixes(prefix).items():
            is_repeat = _is_repeat(projection, starts[0] + modelopt.CODES, destination)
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
        if errors := self.errors_in(state_dict, prefix, assign):
            error_msgs += errors
            return
        for projection, starts in self.matrix_prefixes(prefix).items():
            parts = _parts(projection, starts, state_dict)
            if starts[0] + modelopt.CODES not in state_dict:
                missing_keys += [start + part for start in starts for part in parts]
                continue
            matrices = [{part: state_dict[start + part] for part in parts} for start in starts]
            joined = modelopt.join(matrices, stacked=len(projection.weight.shape) == 3)
            (projection.replace_buffers if assign else projection.overwrite_buffers)(*joined)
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


def _graph_errors(projection: Projection, starts: list[str], state: State) -> list[str]:
    if not projection.is_in_a_graph():
        return []
    by_row = any(state[start + modelopt.GLOBAL_SCALE].numel() != 1 for start in starts)
    keys = [start + modelopt.INPUT_SCALE for start in starts]
    offered = torch.tensor([float(state[key]) for key in keys]) if keys[0] in state else None
    if change := projection.change_that_graphs_miss(by_row, offered):
        return [
            f"the state of {starts[0]}{modelopt.CODES} {change}, which the CUDA graph that "
            "captured this NVFP4 layer would not follow; load with assign=True, and capture again"
        ]
    return []


def _shape_errors(key: str, value: Any, shape: torch.Size) -> list[str]:
    if getattr(value, "shape", None) == shape:
        return []
    return [f"{key} must be {list(shape)}, got {describe(value)}"]


def _parts(projection: Projection, starts: list[str], state: State) -> tuple[str, ...]:
    """Returns the parts to load. The input scale is one if the projection or the state has it."""
    offered = any(start + modelopt.INPUT_SCALE in state for start in starts)
    return modelopt.PARTS if offered or projection.input_scale is not None else modelopt.PARTS[:-1]
