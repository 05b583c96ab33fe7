"""A shared file holds what was written to it, whatever pages it has and whatever it held before."""

import os

import numpy as np
import pytest

from asyncobj._compat import system

pytestmark = pytest.mark.skipif(not system.IS_LINUX, reason="only Linux has files in memory")

MIB = 2**20


def test_a_file_grows_by_little_more_than_is_asked_and_keeps_its_bytes():
    descriptor, written = system.create_memory_file(), b""
    for nbytes in (1000, MIB, 2 * MIB, 5 * MIB + 1, 6 * MIB - 1, 11 * MIB):
        system.grow_memory_file(descriptor, nbytes)
        assert os.fstat(descriptor).st_size < nbytes + 2 * MIB
        assert os.pread(descriptor, len(written), 0) == written
        written = np.random.default_rng(nbytes).bytes(nbytes)
        system.write_file(descriptor, [memoryview(written)], 0)
        system.read_file(descriptor, [memoryview(read := bytearray(nbytes))], 0)
        assert read == written
    os.close(descriptor)
