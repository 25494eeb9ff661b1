"""The entry point. vLLM calls it in every process, with or without `--quantization hybrid_fp4`.

So it only registers a name. All that depends on vLLM's version is imported once the name is used.
"""

from typing import Any

from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.vllm.hooks import require_hooks
from hybrid_fp4.vllm.options import NAME


def register() -> None:
    try:
        from vllm.model_executor.layers.quantization import (
            QuantizationConfig,
            register_quantization_config,
        )
    except ImportError:
        return  # A vLLM with no such registry will say that it does not know the method.

    @register_quantization_config(NAME)
    class Selector(QuantizationConfig):
        """Never instantiated: `from_config` returns a subclass of one of vLLM's own configs."""

        @classmethod
        def override_quantization_method(
            cls, settings: Any, user_quant: str | None, *_: Any, **__: Any
        ) -> str | None:
            return NAME if user_quant == NAME else None

        @classmethod
        def from_config(cls, settings: dict[str, Any]) -> Any:
            require_hooks()
            from hybrid_fp4.vllm.configs import config_for

            return config_for(settings)

        @staticmethod
        def get_config_filenames() -> list[str]:
            """vLLM asks only if it has found no settings."""
            raise UnsupportedError(
                f"--quantization {NAME} needs an NVFP4 checkpoint, and this one is not quantized; "
                "make one with hybrid_fp4.quantize_model and save_pretrained"
            )
