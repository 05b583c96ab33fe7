"""The launcher. It names the patch in the environment, and then becomes the user's program.

With `--max-lost` it forks first. The child becomes the program, and the parent supervises it.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

from asyncobj._launch import PYTHON_OPTIONS, child, supervisor

_STARTUP = Path(__file__).with_name("startup")  # Its `sitecustomize` reads ASYNCOBJ_PATCH.
_WITH_VALUE = ("--transport", "--timeout", "--map-location", "--max-lost")
# torch.distributed.launch puts one of these before the script.
_PASSED_ON = ("--local-rank", "--local_rank")


def main() -> NoReturn:
    parser = argparse.ArgumentParser(
        "asyncobj",
        usage="%(prog)s [options] (script | -m module | command) [arguments ...]",
        description="Run a program with asyncobj's object calls in place of torch's, in every "
        "Python process that it starts.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--transport", choices=["auto", "host", "group"])
    parser.add_argument("--timeout", type=_timeout, metavar="SECONDS")
    parser.add_argument("--map-location", type=_device, metavar="DEVICE")
    parser.add_argument(
        "--max-lost",
        type=_count,
        metavar="N",
        help="under torchrun, let the job go on after the first N ranks that are killed or fail",
    )
    parser.add_argument("-m", action="store_true", help="run a module in place of a script")
    own, program = _split(sys.argv[1:])
    options = vars(parser.parse_args(own))
    is_module = options.pop("m", False)
    max_lost = options.pop("max_lost", 0)
    if not program:
        parser.error("give a script, a command, or -m and a module")
    if max_lost:
        try:
            place = supervisor.find_place(max_lost)
        except ValueError as error:
            parser.error(str(error))
        forked = child.fork()
        if forked is not None:
            supervisor.supervise(forked, place, max_lost)
    if not is_module and not _is_for_python(program[0]) and shutil.which(program[0]):
        _become(program, _environment(options, pid=None))
    if sys.flags.ignore_environment:
        for name in [name for name in os.environ if name.startswith("PYTHON")]:
            del os.environ[name]
    if sys.flags.isolated:
        os.environ["PYTHONSAFEPATH"] = "1"
    command = [sys.executable, *_python_options(), *["-m"] * is_module, *program]
    _become(command, _environment(options, os.getpid()))


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Part the launcher's arguments from the program's, which argparse must not see."""
    own: list[str] = []
    passed_on: list[str] = []
    while arguments and (first := arguments[0]).startswith("-"):
        if first.startswith("-m") and first != "-m":  # Python takes -mname too.
            own.append("-m")
            arguments = [first[2:], *arguments[1:]]
            break
        count = 2 if first in _WITH_VALUE + _PASSED_ON else 1
        (passed_on if first.partition("=")[0] in _PASSED_ON else own).extend(arguments[:count])
        arguments = arguments[count:]
    return own, [arguments[0], *passed_on, *arguments[1:]] if arguments else []


def _timeout(text: str) -> float:
    try:
        if float(text) >= 0:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be 0 or more seconds, not {text!r}")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, 0 or more, not {text!r}")
    return int(text)


def _device(text: str) -> str:
    import torch  # Only this option makes the launcher itself wait for torch.

    try:
        return str(torch.device(text))
    except RuntimeError as error:
        raise argparse.ArgumentTypeError(
            f"map_location={text!r} is not a device: {error}"
        ) from None


def _is_for_python(name: str) -> bool:
    return os.path.isfile(name) or os.path.isfile(os.path.join(name, "__main__.py"))


def _python_options() -> list[str]:
    """Return this interpreter's options, less -m and those that keep `sitecustomize` from running.

    The environment does the work of -E and -I in their place.
    """
    *options, last = PYTHON_OPTIONS
    kept = [
        re.sub("[ES]", "", option).replace("I", "s")
        if re.fullmatch("-[bBdEiIOPqRsSuvx]+", option)
        else option
        for option in (*options, last.removesuffix("m"))
    ]
    return [option for option in kept if option != "-"]


def _environment(options: dict[str, Any], pid: int | None) -> dict[str, str]:
    """In the process `pid`, a failure to import asyncobj is an error."""
    folders = [str(_STARTUP), *filter(None, [os.environ.get("PYTHONPATH")])]
    if not any(finder.find_spec("asyncobj", None) for finder in sys.meta_path):
        # It runs from a source tree that is not installed.
        folders.append(str(_STARTUP.parents[2]))
    settings = json.dumps({"options": options, "pid": pid})
    return {**os.environ, "PYTHONPATH": os.pathsep.join(folders), "ASYNCOBJ_PATCH": settings}


def _become(command: list[str], environment: dict[str, str]) -> NoReturn:
    if os.name == "nt":  # There, exec starts another process and does not wait for it.
        sys.exit(subprocess.call(command, env=environment))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which exec would keep.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        sys.exit(f"asyncobj: cannot run {command[0]!r}: {error}")
