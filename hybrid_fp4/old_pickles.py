"""Lets pickles open that name a class by the module where release fab7b93 had it.

Such a module is an empty stand-in, which imports the class's present module when pickle asks for
the class. So transformers is imported only for a pickle that needs it.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

_OLD_PACKAGE = "hybrid_fp4.models"
_MOVED = {
    "experts": {"Form": "hf.experts.Layout"},
    "integration": {
        "NVFP4Config": "hf.quantizer.NVFP4Config",
        "NVFP4Quantizer": "hf.quantizer.NVFP4Quantizer",
    },
    "placement": {"Llama4Moe": "replace.install.Llama4Moe"},
    "scheme": {"Scheme": "checkpoint.quant_config.Scheme"},
    "weight_reads": {
        "ReadableLinear": "replace.readable.ReadableLinear",
        "ReadableWeight": "replace.readable.ReadableWeight",
    },
}


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        path = _MOVED[self.__name__.rpartition(".")[2]].get(name)
        if path is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, new_name = path.rpartition(".")
        return getattr(importlib.import_module(f"hybrid_fp4.{module}"), new_name)


sys.modules[_OLD_PACKAGE] = ModuleType(_OLD_PACKAGE)
sys.modules.update(
    {f"{_OLD_PACKAGE}.{name}": _OldModule(f"{_OLD_PACKAGE}.{name}") for name in _MOVED}
)
