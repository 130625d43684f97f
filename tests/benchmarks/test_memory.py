import subprocess
import sys
from contextlib import ExitStack

import pytest

from benchmarks import memory

SIZE = 100_000_000


@pytest.fixture
def after():
    """The id of a process that has run some code and now waits."""
    with ExitStack() as stack:

        def start(code):
            command = [sys.executable, "-c", f"{code}\nprint(flush=True)\nimport sys; sys.stdin.read()"]
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert process.stdout.readline()
            return process.pid

        yield start


def test_a_peak_that_has_passed_still_counts(after):
    idle, spiked = memory.peak_bytes([after("")]), after(f"len(b'x' * {SIZE})")
    assert memory.peak_bytes([spiked]) - idle == pytest.approx(SIZE, rel=0.1)
    memory.forget_peak(spiked)
    assert memory.peak_bytes([spiked]) - idle < SIZE / 10


def test_a_shared_file_counts_once_and_in_full(after, tmp_path):
    (path := tmp_path / "weights").write_bytes(b"x" * SIZE)
    code = f"import mmap; f = open({str(path)!r}); m = mmap.mmap(f.fileno(), 0, prot=mmap.PROT_READ); m.find(b'y')"
    idle, readers = [after("") for _ in range(2)], [after(code) for _ in range(3)]
    assert memory.peak_bytes(readers[:2]) - memory.peak_bytes(idle) == pytest.approx(SIZE, rel=0.1)
