"""Runs a script or a module as `python` would, with torch's object calls replaced by asyncobj's."""

import argparse
import builtins
import importlib.machinery
import importlib.util
import os
import pkgutil
import sys
from types import CodeType, ModuleType

from asyncobj._launch.patch import patch_torch


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m asyncobj",
        usage="%(prog)s [options] (script | -m module) [arguments ...]",
        description=__doc__,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--transport", choices=["auto", "host", "group"])
    parser.add_argument("--timeout", type=float, metavar="SECONDS")
    parser.add_argument("--map-location", metavar="DEVICE")
    parser.add_argument("-m", action="store_true", help="run a module in place of a script")
    own, program = _split(sys.argv[1:])
    options = vars(parser.parse_args(own))
    is_module = options.pop("m", False)
    if not program:
        parser.error("give a script, or -m and a module")
    try:
        patch_torch(**options)
    except ValueError as error:
        parser.error(str(error))
    # Unlike runpy's, this module stays `__main__` for good, so that calls which are still pending
    # at exit can unpickle the script's classes.
    module = ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __annotations__={})
    sys.argv = program
    code = _find_module(module, program[0]) if is_module else _find_script(module, program[0])
    sys.modules["__main__"] = module
    exec(code, vars(module))


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Part the launcher's arguments from the program's, which argparse must not see."""
    at = 0
    while at < len(arguments) and arguments[at].startswith("-"):
        if arguments[at].startswith("-m") and arguments[at] != "-m":  # Python takes -mname too.
            return [*arguments[:at], "-m"], [arguments[at][2:], *arguments[at + 1 :]]
        takes_value = arguments[at] in ("--transport", "--timeout", "--map-location")
        at += 1 + takes_value
    return arguments[:at], arguments[at:]


def _find_module(module: ModuleType, name: str) -> CodeType:
    sys.argv[0] = "-m"  # This is what a package sees while Python is still looking for its module.
    try:
        spec = importlib.util.find_spec(name)
        if spec and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(name := f"{name}.__main__")
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # The package's own import has failed.
            raise
        spec = None
    if spec is None:
        sys.exit(f"{sys.executable}: No module named {name}")
    sys.argv[0] = spec.origin or name
    return _adopt(module, spec)


def _find_script(module: ModuleType, path: str) -> CodeType:
    absolute = os.path.abspath(path)
    finder = pkgutil.get_importer(absolute)  # There is one for a folder or a zip file.
    folder = absolute if finder else os.path.dirname(os.path.realpath(path))
    if not (getattr(sys.flags, "safe_path", False) or sys.flags.isolated):
        sys.path[0] = folder
    if finder and (spec := finder.find_spec("__main__")):
        return _adopt(module, spec)
    if not os.path.isfile(path):
        print(f"{sys.executable}: can't open file {absolute!r}", file=sys.stderr)
        sys.exit(2)
    loader = importlib.machinery.SourceFileLoader("__main__", absolute)
    vars(module).update(__file__=absolute, __loader__=loader, __cached__=None)
    return compile(loader.get_data(absolute), absolute, "exec", dont_inherit=True)


def _adopt(module: ModuleType, spec: importlib.machinery.ModuleSpec) -> CodeType:
    vars(module).update(__file__=spec.origin, __cached__=spec.cached, __loader__=spec.loader)
    vars(module).update(__package__=spec.parent, __spec__=spec)
    return spec.loader.get_code(spec.name)  # type: ignore[union-attr, no-any-return]


if __name__ == "__main__":
    main()
