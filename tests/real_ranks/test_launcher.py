"""python -m asyncobj: against python itself, and under programs that know nothing of it."""

import json
import os
import shutil
import signal
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.launch import ROOT, TIME_LIMIT, environment, free_port, run, torchrun

slow = pytest.mark.slow

SHOW_PATCH = "import torch; print(torch.distributed.all_gather_object.__module__.split('.')[0])"
COMMANDS = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

PROBE = """
import pickle, sys
import __main__

class Point:
    pass

assert vars(__main__) is globals() and type(pickle.loads(pickle.dumps(Point()))) is Point
path = [entry for entry in sys.path if not entry.endswith("_launch/startup")]
print(sys.argv, path, sorted(globals()), __name__, __file__, __package__, __cached__)
print(__spec__ and __spec__.name, type(__loader__).__name__, type(__builtins__).__name__)
print(sys.flags, sys.warnoptions, sorted(sys.modules.keys() - {"sitecustomize"}))
sys.exit(5)
"""


def python(folder, *args, **env):
    command, env = [sys.executable, *args], environment(**env)
    ended = subprocess.run(
        command, cwd=folder, env=env, capture_output=True, text=True, timeout=TIME_LIMIT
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
        "-m package",
        "-m package.probe",
        "-mpackage.probe",
        "link.py",
        "package",
        "app.zip",
    ],
)
def test_a_program_sees_what_python_would_show_it(folder, program):
    args = [*program.split(), "--timeout", "x", "-m", "--", "-h"]
    expected = python(folder, *args)
    assert expected[0] == 5
    assert python(folder, "-m", "asyncobj", "--timeout", "9", *args) == expected


@pytest.mark.parametrize("options", ["-u -O -W error -m ", "-Bm ", "-m"])
def test_pythons_own_options_reach_the_program(folder, options):
    expected = python(folder, *f"{options}package".split())
    assert python(folder, *f"{options}asyncobj -m package".split()) == expected


@pytest.mark.parametrize(
    "code", ["pass", "raise SystemExit('why')", "raise KeyError(1)", "raise KeyboardInterrupt", "("]
)
def test_a_program_ends_as_under_python(tmp_path, code):
    (tmp_path / "script.py").write_text(code)
    expected, _, last_words = python(tmp_path, "script.py")
    actual, _, errors = python(tmp_path, "-m", "asyncobj", "script.py")
    assert (actual, errors.splitlines()[-1:]) == (expected, last_words.splitlines()[-1:])


def test_a_signal_reaches_the_program_itself(tmp_path):
    (tmp_path / "script.py").write_text("import os; print(os.getpid(), flush=True); input()")
    command = [sys.executable, "-m", "asyncobj", tmp_path / "script.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), **pipes) as process:
        assert int(process.stdout.readline()) == process.pid
        process.terminate()
        assert process.wait(TIME_LIMIT) == -signal.SIGTERM


def test_torch_is_imported_and_patched_only_when_the_program_asks(tmp_path):
    for name in ("queue", "argparse", "json", "typing"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('this is not the standard module')")
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts" / "train.py").write_text(f"""
import importlib.util, os, sys
assert importlib.util.find_spec("torch") and "torch" not in sys.modules
os.environ["OMP_NUM_THREADS"] = "1"
{SHOW_PATCH}
print(torch.get_num_threads(), sys.argv[1:])
""")
    args = ["-m", "asyncobj", "--local-rank=3", "--timeout", "9", "scripts/train.py", "-x"]
    ended = python(tmp_path, *args, OMP_NUM_THREADS=2)
    assert ended == (0, "asyncobj\n1 ['--local-rank=3', '-x']\n", "")


@slow
@pytest.mark.parametrize("option", ["-s", "-E", "-uI"])
@pytest.mark.parametrize("first", ["import asyncobj", "import torch.distributed.nn"])
def test_the_patch_holds_whatever_comes_first(tmp_path, option, first):
    (tmp_path / "script.py").write_text(f"{first}; {SHOW_PATCH}")
    assert python(tmp_path, option, "-m", "asyncobj", "script.py") == (0, "asyncobj\n", "")


def test_the_users_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    (tmp_path / "script.py").write_text("import sitecustomize; print(sitecustomize.__file__)")
    ended = python(ROOT, "-m", "asyncobj", tmp_path / "script.py", PYTHONPATH=tmp_path)
    assert ended == (0, f"theirs\ntheirs\n{tmp_path / 'sitecustomize.py'}\n", "")


@slow
def test_children_are_patched_unless_left_out_or_unable(tmp_path):
    unable = "import sys; sys.modules['asyncobj'] = None; "
    (tmp_path / "script.py").write_text(f"""
import os, subprocess, sys
subprocess.run([sys.executable, "-c", {SHOW_PATCH!r}])
subprocess.run([sys.executable, "-c", {unable + SHOW_PATCH!r}])
del os.environ["ASYNCOBJ_PATCH"]
subprocess.run([sys.executable, "-c", {SHOW_PATCH!r}])
{unable + SHOW_PATCH}
""")
    code, output, errors = python(tmp_path, "-m", "asyncobj", "script.py")
    assert (code, output.split()) == (1, ["asyncobj", "torch", "torch"])
    assert errors.count("Traceback") == 1 and "asyncobj" in errors.splitlines()[-1]
    assert errors.count("keeps torch's own object calls") == 1


@slow
def test_a_child_whose_pythonpath_is_its_parents_path_is_patched(tmp_path):
    (tmp_path / "script.py").write_text(f"""
import os, subprocess, sys
os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
subprocess.run([sys.executable, "-c", {SHOW_PATCH!r}])
""")
    # With torch's plugins off, it makes no difference how the package is installed.
    ended = python(tmp_path, "-m", "asyncobj", "script.py", TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    assert ended == (0, "asyncobj\n", "")


def test_an_error_in_the_users_sitecustomize_is_shown_as_by_python(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import absent")
    (tmp_path / "script.py").write_text("print('ran')")
    code, output, errors = python(
        ROOT, "-m", "asyncobj", tmp_path / "script.py", PYTHONPATH=tmp_path
    )
    assert (code, output, errors.count("No module named 'absent'")) == (0, "ran\n", 2)


def test_a_command_is_looked_up_on_the_path(tmp_path):
    (tmp_path / "sh").mkdir()
    args = ["-m", "asyncobj", "sh", "-c", "yes | head -1; exit 7"]
    assert python(tmp_path, *args) == (7, "y\n", "")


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


def test_a_spawned_child_shares_the_scripts_functions_and_classes(tmp_path):
    (tmp_path / "script.py").write_text("""
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

class Double(int):
    pass

def double(number):
    return Double(2 * number)

if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(list(pool.map(double, [1, 2])))
""")
    assert python(tmp_path, "-m", "asyncobj", "script.py")[:2] == (0, "[2, 4]\n")


@slow
def test_torchs_older_launcher_passes_the_local_rank(tmp_path):
    (tmp_path / "script.py").write_text(f"import sys; print(sys.argv[1:]); {SHOW_PATCH}")
    launch = ["-m", "torch.distributed.launch", "--master-port", free_port()]
    output = run(sys.executable, *launch, "-m", "asyncobj", "script.py", "-x", cwd=tmp_path)
    assert "['--local-rank=0', '-x']\nasyncobj\n" in output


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

    def start(folder, launcher):
        torchrun(2, *launcher, "-m", "tests.support.unedited", program, folder)

    assert_as_stock(start, ["-m", "asyncobj"], tmp_path)


@slow
@pytest.mark.parametrize("program", ["spawn", "fabric", "lightning", "accelerate", "checkpoint"])
def test_every_rank_of_a_program_that_starts_its_own_is_patched(program, tmp_path):
    script = ROOT / "tests" / "support" / "unedited.py"

    def start(folder, launcher):
        port = free_port()
        command = {
            # For want of MPI or GPUs, the option --multi_gpu is what makes it start two ranks.
            "accelerate": "accelerate launch --multi_gpu --num_processes 2 "
            f"--main_process_ip 127.0.0.1 --main_process_port {port}",
            "checkpoint": "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2",
        }.get(program, "" if launcher else "python")
        copy = shutil.copy(script, folder)
        run(*launcher, *command.split(), copy, program, folder, cwd=folder, **COMMANDS)

    assert_as_stock(start, ["asyncobj"], tmp_path)


def assert_as_stock(start, launcher, tmp_path):
    def reports(name, launcher):
        (folder := tmp_path / name).mkdir()
        start(folder, launcher)
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]

    for stock, ours in zip(reports("stock", []), reports("ours", launcher), strict=True):
        assert ours["result"] == stock["result"]
        assert stock["calls"]["torch"] and not stock["calls"]["asyncobj"]
        assert ours["calls"] == {"torch": [], "asyncobj": stock["calls"]["torch"]}


@slow
@pytest.mark.parametrize("source", ["wheel", "git", "nothing"])
def test_the_launcher_works_however_the_package_was_installed(tmp_path, source):
    tree, venv = tmp_path / "tree", tmp_path / "venv"
    shutil.copytree(ROOT / "asyncobj", tree / "asyncobj", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md", "_asyncobj_autoload.py"):
        shutil.copy(ROOT / name, tree)
    run(sys.executable, "-m", "venv", venv)
    pip = [venv / "bin" / "python", "-m", "pip", "--quiet"]
    launcher, cwd = [venv / "bin" / "asyncobj"], tmp_path
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, tree, cwd=cwd, PYTHONPATH="")
        run(*pip, "install", "--no-deps", *tmp_path.glob("*.whl"), cwd=cwd, PYTHONPATH="")
    elif source == "git":
        git = ["git", "-C", tree, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init"], ["add", "."], ["commit", "-m", "Add the package"]):
            run(*git, *step)
        run(*pip, "install", "--no-deps", f"git+file://{tree}", cwd=cwd, PYTHONPATH="")
    else:
        launcher, cwd = [venv / "bin" / "python", "-m", "asyncobj"], tree
    # The new environment borrows torch from this one, but not an editable install of the package.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    script = tmp_path / "script.py"
    script.write_text(f"{SHOW_PATCH}; import asyncobj; print(asyncobj.__file__)")
    home = tree if source == "nothing" else packages
    output = run(*launcher, script, cwd=cwd, PYTHONPATH="")
    assert output.split() == ["asyncobj", str(home / "asyncobj" / "__init__.py")]
    if source == "wheel":
        assert_patched_without_our_sitecustomize(venv, tmp_path)
        (packages / "early.pth").write_text("import torch")
        assert run(*launcher, script, cwd=cwd, PYTHONPATH="") == output


def assert_patched_without_our_sitecustomize(venv, folder):
    (folder / "tool").mkdir()
    (folder / "tool" / "sitecustomize.py").write_text("print('tool')")
    show_options = (
        "import asyncobj, torch; torch.distributed.all_gather_object(out := [0], torch.ones(1)); "
        "print(out[0].device)"
    )
    unable = "import sys; sys.modules['asyncobj'] = None; "
    # An import hook that comes first and asks no other finder keeps ours from seeing torch.
    hook = "import sys, importlib.machinery as m; sys.meta_path.insert(0, m.PathFinder); "
    (folder / "run.sh").write_text(f"""
$1 -c "{hook + SHOW_PATCH}"
PYTHONPATH={folder / "tool"}:$PYTHONPATH $1 -c "{SHOW_PATCH}"
PYTHONPATH=. $1 -c "{show_options}"
$1 -I -c "{SHOW_PATCH}"
$1 -I -c "{unable + SHOW_PATCH}" 2>errors
unset ASYNCOBJ_PATCH
$1 -c "{SHOW_PATCH}; import sys; print('asyncobj' in sys.modules)"
""")
    launcher = [venv / "bin" / "asyncobj", "--map-location", "meta"]
    output = run(*launcher, "sh", "run.sh", venv / "bin" / "python", cwd=folder, PYTHONPATH="")
    expected = ["asyncobj", "tool", "asyncobj", "meta", "asyncobj", "torch", "torch", "False"]
    assert output.split() == expected
    assert "keeps torch's own object calls" in (folder / "errors").read_text()
