"""A short form of `make soak`, whose full length is too much for every change."""

import os
import subprocess
import sys

import pytest

from tests.support.launch import ROOT


@pytest.mark.slow
def test_a_thousand_checksummed_calls_beside_ddp():
    command = [sys.executable, "-m", "tests.support.soak", "mixed"]
    environment = os.environ | {"SOAK_CALLS": "1000"}
    done = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=150
    )
    assert "mixed: passed" in done.stdout, done.stdout + done.stderr
