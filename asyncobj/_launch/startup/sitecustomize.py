"""Patches torch when it is imported. Python runs this at startup, since it is on PYTHONPATH.

Every Python process of a launched program runs it, whatever its version and its packages. So it
imports nothing new until torch is imported, and an import hook from a library would be too slow.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class _TorchFinder:
    """Lets the other finders find torch, and adds the patch to its loading."""

    def __init__(self, settings: str) -> None:
        self._settings = settings
        self._is_finding = False

    def find_spec(self, name: str, *_: object, **__: object) -> "ModuleSpec | None":
        if name != "torch" or self._is_finding:
            return None
        import importlib.util

        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec and spec.loader and spec.origin:
            load = spec.loader.exec_module

            def load_and_patch(module: "ModuleType") -> None:
                load(module)
                if module.__name__ == name and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _patch(self._settings)

            spec.loader.exec_module = load_and_patch  # type: ignore[method-assign]
        return spec


def _patch(text: str) -> None:
    import json

    settings = json.loads(text)
    try:
        from asyncobj._launch.patch import patch_torch
    except Exception:
        if settings["pid"] == os.getpid():
            raise
        return  # This child has another environment, and runs as it would have.
    patch_torch(**settings["options"])


_folder = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _folder]
if (_settings := os.environ.get("ASYNCOBJ_PATCH")) and "torch" in sys.modules:
    _patch(_settings)  # A .pth file has imported it.
elif _settings:
    sys.meta_path.insert(0, _TorchFinder(_settings))

# This module hides the user's of the same name. If there is none, Python ignores the ImportError.
del sys.modules[__name__]
__import__(__name__)
