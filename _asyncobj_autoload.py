"""Patches torch in a launched process where the launcher's `sitecustomize` does not.

That is so where `PYTHONPATH` has been replaced or is ignored, and where another tool's
`sitecustomize` or import hook comes first. At the end of its own import, torch calls every entry
point of the group "torch.backends", and this is one. Every program that imports torch thus imports
this module, which is why it stands outside the package and does nothing unless the launcher has
asked for it.
"""

import json
import os
import sys


def patch_if_launched() -> None:
    settings = os.environ.get("ASYNCOBJ_PATCH")
    if not settings:
        return
    # The `sitecustomize` waits until torch has loaded its other plugins, so it is the better way.
    if any(getattr(finder, "asyncobj_will_patch", False) for finder in sys.meta_path):
        return
    try:
        from asyncobj._launch.patch import patch_torch
    except Exception as error:
        sys.stderr.write(
            f"asyncobj: process {os.getpid()} keeps torch's own object calls, which cannot pair "
            f"with a patched rank's, because {sys.executable} cannot import asyncobj: {error!r}\n"
        )
        return
    patch_torch(**json.loads(settings)["options"])
