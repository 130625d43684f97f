import os
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.commands import tinsmith_command
from tests.support.needs import lacking
from tinsmith.envs.sandbox import NOBODY, Bounds, Result, Sandbox, SandboxError

pytestmark = pytest.mark.usefixtures("sandbox_starts")


def test_files_last_and_are_private():
    mine, other = Sandbox({"a.txt": b"tin\n", "d": None}), Sandbox()
    assert mine.run("mv a.txt d/b.txt; ln -s /etc/passwd link; cd d; export X=1").status == 0
    assert mine.run("cat d/b.txt; echo $X; pwd").output == "tin\n\n/work\n"
    assert mine.files == {"d": None, "d/b.txt": b"tin\n", "link": b""}
    mine.run("chmod 0 d/b.txt d")
    assert mine.files["d/b.txt"] == b"tin\n"
    assert other.run("ls -A").output == ""


def test_it_cannot_reach_a_loopback_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = f"echo hello > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}"
        result = Sandbox().run(command)
        assert result.status == 1 and "Connection refused" in result.output
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
        assert subprocess.run(["bash", "-c", command]).returncode == 0, "outside, the same command gets through"


def test_it_sees_no_file_or_variable_of_the_host(monkeypatch):
    monkeypatch.setenv("TIN_SECRET", "solder")
    with tempfile.TemporaryDirectory() as folder:  # Open to everyone, so that only the sandbox is in the way.
        Path(folder).chmod(0o777)
        (outside := Path(folder) / "secret").write_text("solder")
        outside.chmod(0o666)
        result = Sandbox().run(f"cat {outside}; echo x > {outside}; env; cat /proc/*/environ; touch /usr/bin/x")
        assert "No such file" in result.output and "Read-only" in result.output and "solder" not in result.output
        assert outside.read_text() == "solder"


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("sleep 30", "stopped after at most 0.5 s"),
        ("seq 100000", "cut at 2000 bytes"),
        ("head -c 6M /dev/zero > big", "No space left"),
        ("dd if=/dev/zero of=/dev/null bs=300M count=1", "memory exhausted"),
        ("for n in {1..40}; do sleep 5 & done; wait", "Resource temporarily unavailable"),
        ("echo \0", "null byte"),
    ],
)
def test_bounds(command, said):
    sandbox = Sandbox({"kept": b"1"}, Bounds(seconds=0.5 if "sleep" in command else 20))
    result = sandbox.run(command)
    assert said in result.output + result.notice and len(result.output) <= 2000
    assert sandbox.run("cat kept").output == "1"


@pytest.fixture(scope="module")
def python():
    """Makes a command of a program for the system's Python, the one that the sandbox has."""
    if not Path("/usr/bin/python3").exists():
        lacking("the sandbox has no Python without /usr/bin/python3")
    return lambda program: f"python3 -c {shlex.quote(program)}"


@pytest.mark.parametrize(
    "call",
    [
        "libc.ptrace(0, 0, 0, 0)",
        "libc.syscall(425, 1, ctypes.create_string_buffer(120))",  # io_uring_setup, on every architecture.
        "libc.personality(0)",
        "libc.unshare(0)",
        "libc.socket(16, 3, 0)",  # Netlink.
        "libc.memfd_create(b'tin', 0)",
        "libc.shmget(0, 4096, 0o600)",
        "libc.mmap(None, 4096, 3, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS, -1, None)",
    ],
)
def test_system_calls_that_ordinary_programs_do_without_are_refused(python, call):
    program = "import ctypes, errno, mmap; libc = ctypes.CDLL(None, use_errno=True)\n"
    program += f"print({call}, errno.errorcode.get(ctypes.get_errno()))"
    assert Sandbox(bounds=Bounds(seconds=60)).run(python(program)).output == "-1 ENOSYS\n"


def test_the_caller_is_not_forked():
    """gRPC's handlers of a fork would log into the command's output."""
    program = """
import ctypes
from tinsmith.envs.sandbox import Sandbox
libc = ctypes.CDLL(None)
libc.__register_atfork(libc.abort, None, None, None)
print(Sandbox().run("echo tin").output, end="")
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "tin\n"


def test_ordinary_programs_run(python):
    program = """
import asyncio, mmap, socket, sqlite3, subprocess, threading
together = threading.Barrier(17)
for _ in range(16):
    threading.Thread(target=together.wait, daemon=True).start()
together.wait()
with socket.create_server(("127.0.0.1", 0)) as server:
    socket.create_connection(server.getsockname())
asyncio.run(asyncio.sleep(0.01))
sqlite3.connect("db").executescript("PRAGMA journal_mode=WAL; CREATE TABLE t AS SELECT 1")
print(subprocess.check_output(["./a.out"], text=True))
"""
    source = b'#include <stdio.h>\nint main(void) { return puts("tin") < 0; }'
    sandbox = Sandbox({"a.c": source}, Bounds(seconds=60))
    tools = "cp -a a.c b.c; ls -l >/dev/null; tar -czf a.tgz b.c; find . -name '*.tgz' | sort | xargs wc -c >/dev/null"
    assert sandbox.run(f"set -e; gcc a.c; {tools}; {python(program)}") == Result("tin\n\n", 0)


HOLD = "held = b'x' * (24 << 20); time.sleep(60)"
GREEDY = {
    "processes": f"os.fork(); os.fork(); {HOLD}",
    "orphans": f"os.fork() and time.sleep(60); os.fork() and os._exit(0); os.setsid(); os.fork(); os.fork(); {HOLD}",
    "without a first thread": f"os.fork(); os.fork(); Thread(target=exec, args=({HOLD!r}, globals())).start(); "
    "ctypes.CDLL(None).pthread_exit(None)",
    "sockets": "held = [socket.socketpair() for _ in range(100)]; time.sleep(60)",
    "empty files": "[os.mknod(f'/tmp/{n}') for n in range(90_000)]; time.sleep(60)",
}
TOO_MUCH = Result("", 137, "The command took more than 80 MiB of memory, and its changes are undone.")


def greedy(python, name):
    return "rm kept; " + python(f"import ctypes, os, socket, time; from threading import Thread; {GREEDY[name]}")


@pytest.mark.parametrize("name", GREEDY)
def test_memory_is_bounded_for_all_processes_together(python, name):
    sandbox = Sandbox({"kept": b"1"}, Bounds(seconds=30, memory_mib=80))
    assert sandbox.run(greedy(python, name)) == TOO_MUCH
    assert sandbox.run("cat kept").output == "1"


def test_memory_that_processes_share_counts_once(python):
    program = """
import os, time
held = b"x" * (50 << 20)
os.mkfifo("gate")
for _ in range(3):
    os.fork() or (time.sleep(0.5), open("gate", "w"), os._exit(0))
# Until its input opens, this child runs in its parent's address space.
opening = (os.POSIX_SPAWN_OPEN, 0, "gate", os.O_RDONLY, 0)
os.waitpid(os.posix_spawn("/bin/echo", ["echo", "tin"], {}, file_actions=[opening]), 0)
"""
    assert Sandbox(bounds=Bounds(seconds=60, memory_mib=80)).run(python(program)) == Result("tin\n", 0)


def test_zeros_cannot_be_mapped_as_memory_that_no_process_owns(python):
    program = "import mmap, os; mmap.mmap(os.open('/dev/zero', os.O_RDWR), 4096)"
    assert "No such device" in Sandbox(bounds=Bounds(seconds=60)).run(python(program)).output


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests are such a user's already")
def test_a_user_without_root_gets_the_filter_and_the_bound(python):
    program = f"""
import ctypes, os, sys
from tinsmith.envs.sandbox import Bounds, Sandbox
os.setgroups([]), os.setgid({NOBODY - 1}), os.setuid({NOBODY - 1})
ctypes.CDLL(None).prctl(4, 1)  # Owns its files in /proc again, as if it had started so.
for command in sys.argv[1:]:
    print(Sandbox(bounds=Bounds(seconds=30, memory_mib=80)).run(command))
"""
    commands = ["grep ^Seccomp: /proc/self/status", greedy(python, "processes"), greedy(python, "empty files")]
    said = subprocess.check_output([sys.executable, "-c", program, *commands], text=True)
    assert said.splitlines() == [str(Result("Seccomp:\t2\n", 0)), str(TOO_MUCH), str(TOO_MUCH)]


def test_without_bubblewrap_nothing_runs(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match="install bubblewrap"):
        Sandbox().run(f"echo > {tmp_path}/ran")
    assert "install bubblewrap" in tinsmith_command(None, "env", "serve", "terminal", "--port=0", fail=True)
    assert not list(tmp_path.iterdir())
