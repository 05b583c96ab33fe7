"""python -m asyncobj: against python itself, and under programs that know nothing of it."""

import json
import subprocess
import sys
import zipfile

import pytest

from tests.support.launch import TIME_LIMIT, environment, torchrun

slow = pytest.mark.slow

PROBE = """
import pickle, sys
import __main__

class Point:
    pass

assert vars(__main__) is globals() and type(pickle.loads(pickle.dumps(Point()))) is Point
print(sys.argv, sys.path, sorted(globals()), __name__, __file__, __package__, __cached__)
print(__spec__ and __spec__.name, type(__loader__).__name__, type(__builtins__).__name__)
sys.exit(5)
"""


def python(folder, *args):
    command = [sys.executable, *args]
    ended = subprocess.run(
        command, cwd=folder, env=environment(), capture_output=True, text=True, timeout=TIME_LIMIT
    )
    return ended.returncode, ended.stdout, ended.stderr


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "package").mkdir()
    for name in ("probe", "__main__"):
        (tmp_path / "package" / f"{name}.py").write_text(PROBE)
    (tmp_path / "package" / "__init__.py").write_text("import sys; print(sys.argv)")
    (tmp_path / "link.py").symlink_to("package/probe.py")
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.writestr("__main__.py", PROBE)
    return tmp_path


@pytest.mark.parametrize(
    "program",
    [
        "package/probe.py",
        pytest.param("-m package", marks=slow),
        pytest.param("-m package.probe", marks=slow),
        pytest.param("-mpackage.probe", marks=slow),
        pytest.param("link.py", marks=slow),
        pytest.param("package", marks=slow),
        pytest.param("app.zip", marks=slow),
    ],
)
def test_a_program_sees_what_python_would_show_it(folder, program):
    args = [*program.split(), "--timeout", "x", "-m", "--", "-h"]
    expected = python(folder, *args)
    assert expected[0] == 5
    assert python(folder, "-m", "asyncobj", "--timeout", "9", *args) == expected


@slow
@pytest.mark.parametrize(
    "code", ["pass", "raise SystemExit('why')", "raise KeyError(1)", "raise KeyboardInterrupt", "("]
)
def test_a_program_ends_as_under_python(tmp_path, code):
    (tmp_path / "script.py").write_text(code)
    expected, _, last_words = python(tmp_path, "script.py")
    actual, _, errors = python(tmp_path, "-m", "asyncobj", "script.py")
    assert (actual, errors.splitlines()[-1:]) == (expected, last_words.splitlines()[-1:])


@slow
@pytest.mark.parametrize(
    ("args", "code", "text"),
    [
        ("absent.py", 2, "can't open file"),
        ("-m absent", 1, "No module named absent"),
        ("-m absent.inner", 1, "No module named"),
        ("", 2, "give a script"),
        ("--timeout -1 link.py", 2, "timeout"),
        ("--map-location nowhere link.py", 2, "map_location"),
        ("--colour link.py", 2, "unrecognized arguments: --colour"),
    ],
)
def test_a_wrong_command_is_explained(folder, args, code, text):
    actual, output, errors = python(folder, "-m", "asyncobj", *args.split())
    assert (actual, output) == (code, "") and text in errors and "Traceback" not in errors


@slow
def test_a_spawned_child_finds_the_scripts_functions(tmp_path):
    (tmp_path / "script.py").write_text("""
import multiprocessing

def double(number):
    return 2 * number

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(double, [1, 2]))
""")
    assert python(tmp_path, "-m", "asyncobj", "script.py")[:2] == (0, "[2, 4]\n")


@slow
def test_the_options_and_the_scripts_classes_reach_the_ranks(tmp_path):
    (tmp_path / "script.py").write_text("""
import sys
import torch
import torch.distributed as dist
from torch.distributed import all_gather_object

class Sample:
    def __init__(self):
        self.tensor = torch.ones(1)

dist.init_process_group("gloo")
all_gather_object(out := [None] * 2, Sample())
try:
    dist.recv_object_list([None])
except ValueError as error:
    print([(type(s) is Sample, s.tensor.device.type) for s in out], sys.argv[1:], error)
dist.barrier()
dist.destroy_process_group()
""")
    options = ["--transport", "group", "--timeout=60", "--map-location", "meta"]
    output = torchrun(2, "-m", "asyncobj", *options, tmp_path / "script.py", "--lr", "1e-3")
    for expected in ["[(True, 'meta'), (True, 'meta')]", "['--lr', '1e-3']", 'transport="group"']:
        assert output.count(expected) == 2, output


@slow
@pytest.mark.parametrize("program", ["accelerate", "lightning", "checkpoint"])
def test_an_unedited_program_gives_stock_torchs_results(program, tmp_path):
    if program != "checkpoint":
        pytest.importorskip(program)

    def run(name, *launcher):
        (folder := tmp_path / name).mkdir()
        torchrun(2, *launcher, "-m", "tests.support.unedited", program, folder)
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]

    for stock, ours in zip(run("stock"), run("ours", "-m", "asyncobj"), strict=True):
        assert ours["result"] == stock["result"]
        assert stock["calls"]["torch"] and not stock["calls"]["asyncobj"]
        assert ours["calls"] == {"torch": [], "asyncobj": stock["calls"]["torch"]}
