"""Assignments to a layer's attributes, each of which takes effect or raises."""

from typing import Any, ClassVar

import torch

from hybrid_fp4.core.errors import require_bool

MODES = ("16bit", "fp4")
"""The values of `activations`: W4A16 and W4A4."""

# Every name that some layer has as an argument, an attribute or a key of its state.
_KNOWN = frozenset(
    (
        *("weight", "weight_scale", "weight_scale_2", "codes", "block_scales", "global_scale"),
        *("input_scale", "input_scales", "calibrated"),
        *("bias", "biases", "gate_proj_bias", "up_proj_bias", "down_proj_bias"),
        *("activation", "activations", "allow_fp8", "weights_on_input"),
        *("in_features", "out_features", "num_experts"),
    )
)


class GuardedModule(torch.nn.Module):
    """Refuses an assignment that would do nothing, such as of another kind of layer's setting."""

    _assignable: ClassVar[tuple[str, ...]] = ()
    _fixed: ClassVar[tuple[str, ...]] = ()
    """These may be set once, and after that only to the value that they have."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fixed:
            if not self._is_current(name, value):
                raise AttributeError(
                    f"cannot assign {name!r} of {self._title()}: build a new layer, or load a state"
                )
            if not hasattr(self, name):
                super().__setattr__(name, value)
        elif name in self._assignable:
            self._assign(name, value)
        # A user's subclass may have its own use for the name.
        elif name in _KNOWN and type(self).__module__.startswith("hybrid_fp4."):
            raise AttributeError(
                f"{self._title()} has no use for {name!r}. It takes {', '.join(self._assignable)}"
            )
        else:
            super().__setattr__(name, value)

    def _is_current(self, name: str, value: Any) -> bool:
        """Whether a fixed attribute is unset, or has this value already."""
        return isinstance(value, (int, str)) and getattr(self, name, value) == value

    def _assign(self, name: str, value: Any) -> None:
        """Checks the value and stores it. A subclass adds the checks of its own attributes."""
        if name == "activations":
            check_mode(value)
        elif name in ("allow_fp8", "weights_on_input"):
            require_bool(name, value)
        super().__setattr__(name, value)

    def _title(self) -> str:
        """What errors call the layer."""
        return f"the NVFP4 layer {type(self).__name__}"


def check_mode(activations: str, allowed: tuple[str, ...] = MODES) -> None:
    if activations not in allowed:
        raise ValueError(f"activations must be one of {', '.join(allowed)}, got {activations!r}")


def with_current_names(state: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """Updates a layer's attributes as an earlier release pickled them."""
    renamed = {"_activations": "activations", "fused_form": "fused_layout"}
    return defaults | {renamed.get(name, name): value for name, value in state.items()}
