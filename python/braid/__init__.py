"""Train a PyTorch module with Braid's engine: `export` writes it as a folder, and `fit` also trains it."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = ["EngineError", "ExportError", "FitResult", "export", "fit"]

if TYPE_CHECKING:
    from braid.engine import EngineError
    from braid.exporter.errors import ExportError
    from braid.exporter.export import export
    from braid.training import FitResult, fit
else:
    _MODULES = {
        "EngineError": "braid.engine",
        "ExportError": "braid.exporter.errors",
        "FitResult": "braid.training",
        "export": "braid.exporter.export",
        "fit": "braid.training",
    }

    def __getattr__(name):
        """Imports on first use, as PyTorch and its exporter take seconds."""
        if name not in _MODULES:
            raise AttributeError(f"module 'braid' has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES[name]), name)

    def __dir__():
        return sorted({*globals(), *__all__})
