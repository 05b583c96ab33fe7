"""Compiles the simulated device against the headers in torch's wheel, once for each version."""

import hashlib
import os
import subprocess
import sysconfig
from pathlib import Path

import torch

COMPILER = "g++"

_SOURCES = Path(__file__).parent
_CACHE = _SOURCES.parents[2] / "build" / "simdev"
_FLAGS = ["-std=c++20", "-O0", "-w", "-shared", "-fPIC", "-fvisibility=hidden", "-DUSE_DISTRIBUTED"]


def library():
    """Return the path of the extension module, which is built if the cache lacks it."""
    home = Path(torch.__file__).parent
    command = [COMPILER, *_FLAGS, f"-I{home}/include", f"-I{sysconfig.get_path('include')}"]
    command += [str(_SOURCES / "module.cpp"), f"-L{home}/lib", f"-Wl,-rpath,{home}/lib"]
    command += ["-lc10", "-ltorch_cpu", "-ltorch_python"]
    key = hashlib.sha256(repr((command, torch.__version__)).encode())
    for source in sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")]):
        key.update(source.read_bytes())
    path = _CACHE / f"{key.hexdigest()[:16]}.so"
    if not path.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        # Another process may be building too, and neither must load a half-written file.
        unfinished = path.with_suffix(f".{os.getpid()}")
        subprocess.run([*command, "-o", unfinished], check=True)
        unfinished.replace(path)
    return path
