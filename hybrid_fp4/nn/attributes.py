"""Assignments to a layer's attributes, each of which takes effect or raises."""

from typing import Any, ClassVar

import torch

# Everything that one of the layers takes, has or saves.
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
    """A module takes any attribute, so a setting of another kind of layer would do nothing."""

    _assignable: ClassVar[tuple[str, ...]] = ()
    _fixed: ClassVar[tuple[str, ...]] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fixed:
            is_same = isinstance(value, (int, str)) and getattr(self, name, value) == value
            if not is_same:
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

    def _assign(self, name: str, value: Any) -> None:
        """Subclasses check the value first."""
        super().__setattr__(name, value)

    def _title(self) -> str:
        """What errors call the layer."""
        return f"the NVFP4 layer {type(self).__name__}"
