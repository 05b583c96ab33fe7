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
        self.asyncobj_will_patch = False  # `_asyncobj_autoload` reads this while torch loads.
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
                self.asyncobj_will_patch = module.__name__ == name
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
    except Exception as error:
        if settings["pid"] == os.getpid():
            raise
        # This child has another environment. It may well be no rank, so it runs on.
        sys.stderr.write(
            f"asyncobj: process {os.getpid()} keeps torch's own object calls, which cannot pair "
            f"with a patched rank's, because {sys.executable} cannot import asyncobj: {error!r}\n"
        )
        return
    patch_torch(**settings["options"])


def _run_hidden_sitecustomize() -> None:
    """Import the module of the same name that this one hides, if there is one."""
    folder = os.path.dirname(__file__)
    places = [place for place, entry in enumerate(sys.path) if entry == folder]
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        # With a module of this name loaded, a later import cannot run this file a second time.
        sys.modules.setdefault(__name__, this_module)
        # The folder goes back, since a program may make a child's PYTHONPATH from `sys.path`.
        if places:
            sys.path.insert(places[0], folder)


_settings = os.environ.get("ASYNCOBJ_PATCH")
if _settings and "torch" in sys.modules:
    _patch(_settings)  # A .pth file has imported it.
elif _settings:
    sys.meta_path.insert(0, _TorchFinder(_settings))
_run_hidden_sitecustomize()
