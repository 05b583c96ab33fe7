"""The public names, their types, and the private names of torch's that the package leans on."""

import inspect
import io
import pickle
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import asyncobj
import asyncobj.testing
from asyncobj._compat import torch_private as _torch
from tests.support.launch import ROOT, environment
from tests.support.ranks import GROUP_TIMEOUT, on_ranks

ERRORS = "AsyncObjError ClosedError DeadlineError MismatchError PeerLostError RemoteError"
FUNCTIONS = """all_gather_object gather_object broadcast_object_list scatter_object_list
    send_object_list recv_object_list all_gather_single all_gather_coalesced close
    as_completed patch_torch"""
MEMBERS = {
    asyncobj: f"{ERRORS} {FUNCTIONS} Channel Collector Future aio testing",
    asyncobj.aio: "wrap",
    asyncobj.testing: "run_ranks",
    asyncobj.Channel: """rank size all_gather gather broadcast scatter all_to_all reduce all_reduce
        scan barrier send recv recv_any collector share map imap latest
        members lost stacks shrink pending""",
    asyncobj.Collector: "put close",
    asyncobj.Future: """wait result exception value done cancel cancelled then
        add_done_callback remove_done_callback set_result set_exception""",
}


@pytest.mark.parametrize("owner", MEMBERS, ids=lambda owner: owner.__name__)
def test_the_public_names_are_these_and_all_are_documented(owner):
    public = {name for name in vars(owner) if not name.startswith("_")}
    assert public == set(MEMBERS[owner].split())
    reference = (ROOT / "docs" / "api.md").read_text() + (ROOT / "docs" / "errors.md").read_text()
    for name in public:
        assert getattr(owner, name).__doc__, name
        assert re.search(rf"\b{name}\b", reference), name


def test_every_operation_takes_a_timeout():
    never_wait = {"rank", "size", "members", "lost", "pending"}
    for name in set(MEMBERS[asyncobj.Channel].split()) - never_wait:
        assert "timeout" in inspect.signature(getattr(asyncobj.Channel, name)).parameters


@pytest.mark.parametrize("name", ERRORS.split())
def test_errors_keep_their_ranks_through_pickle(name):
    error = pickle.loads(pickle.dumps(getattr(asyncobj, name)("text", ranks={3, 1})))
    assert isinstance(error, asyncobj.AsyncObjError) and isinstance(error, RuntimeError)
    assert (str(error), error.ranks) == ("text", [1, 3])


def test_types_carry_through():
    pytest.importorskip("mypy")
    # A user's checker is silent about an installed package too. `make lint` checks that.
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent"]
    command.append("tests/support/typed_usage.py")
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stdout


def test_torchs_private_names_are_used_in_one_module():
    private = re.compile(r"\b(torch|dist)(\.\w+)*\._[a-zA-Z]")
    users = {
        path.name for path in ROOT.glob("asyncobj/**/*.py") if private.search(path.read_text())
    }
    assert users == {"torch_private.py"}


def test_tests_on_real_ranks_reach_private_names_through_one_module():
    for path in ROOT.glob("tests/real_ranks/*.py"):
        assert not re.search(r"asyncobj(\.| import )_[a-z]", path.read_text()), path


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_torch_still_reduces_tensors_with_these_functions():
    from torch.testing._internal.two_tensor import TwoTensor

    def rebuilder(tensor):
        return tensor.__reduce_ex__(5)[0]

    x = torch.ones(2)
    assert rebuilder(x) is _torch.rebuild_dense
    assert rebuilder(x.to(torch.uint16)) is _torch.rebuild_dense_with_dtype
    assert rebuilder(TwoTensor(x, x)) is _torch.rebuild_subclass
    assert TwoTensor(x, x).__reduce_ex__(5)[1][0] is _torch.rebuild_wrapper
    assert rebuilder(torch.quantize_per_tensor(x, 1, 0, torch.qint8)) is _torch.rebuild_quantized


def test_torchs_storages_loader_and_modes():
    from torch._subclasses.fake_tensor import FakeTensorMode

    storage = torch.UntypedStorage(8)
    assert _torch.untyped(_torch.typed(storage, torch.int32)) is _torch.untyped(storage) is storage
    assert _torch.load_restricted(io.BytesIO(b"K\x07Q."), lambda pid: pid + 1) == 8
    with FakeTensorMode(), torch.inference_mode():
        assert _torch.in_dispatch_mode()
        with _torch.real_tensors():
            assert type(torch.ones(1)) is torch.Tensor and not torch.ones(1).is_inference()
    assert not _torch.is_profiling()
    assert hasattr(torch._C, "_cuda_hasPrimaryContext") or not torch.version.cuda
    assert _torch.has_context("other", 0)


def test_it_imports_without_the_calls_that_only_linux_has():
    program = "import os, torch; del os.register_at_fork; import tests.support, asyncobj; "
    program += "assert asyncobj.Channel().all_gather(torch.ones(10**6)).wait()[0].all()"
    subprocess.run(
        [sys.executable, "-c", program], env=environment(WITHOUT_LINUX=1), timeout=100, check=True
    )


@on_ranks(1)
def test_torchs_backends_and_timeout(rank, size):
    assert isinstance(_torch.backends(dist.group.WORLD)["cpu"], dist.ProcessGroupGloo)
    assert _torch.timeout_reader(dist.group.WORLD)() == GROUP_TIMEOUT
