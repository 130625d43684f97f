"""Running a command that a model wrote, under bubblewrap.

The files live in a bounded tmpfs for the length of one command, and as a tar archive in between. So no path of the
host is ever writable, and no link that a command made is ever followed outside.
"""

import io
import os
import posixpath
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO

from ..errors import TinsmithError
from . import memory
from .syscalls import compiled_filter

Files = dict[str, bytes | None]
"""By relative path. None is a folder."""

NOBODY = 65534
_PROGRAMS = ["/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/etc/alternatives"]
_PROGRAMS.append("/usr/include")
_WRITABLE = ("/work", "/tmp", "/out")
_KILLED = 137
_SCRIPT = """
ulimit -c 0 -n 256 -v "$2" -u "$3" -f "$4" && tar -x || exit
{ timeout -s KILL "$5" bash -c "$1" </dev/null >/out/text 2>&1; } 2>/dev/null
status=$?
head -c "$6" /out/text >&2
chmod -R u+rX /work 2>/dev/null
tar -cC /work . 2>/dev/null
exit $status
"""


class SandboxError(TinsmithError):
    """There is no sandbox here, so nothing was run."""


@dataclass(frozen=True)
class Bounds:
    seconds: float = 5
    memory_mib: int = 256
    """Limits both the total memory of a command's processes and the address space of each."""
    processes: int = 32
    files_mib: int = 4
    output_bytes: int = 2000


@dataclass(frozen=True)
class Result:
    output: str
    """Standard output and standard error, as they came."""
    status: int
    notice: str = ""
    """Says which limit the command hit, if any."""


class Sandbox:
    """Files last from one command to the next. Processes, variables and the current folder do not."""

    def __init__(self, files: Mapping[str, bytes | None] | None = None, bounds: Bounds | None = None) -> None:
        self._bounds, self.files = bounds or Bounds(), dict(files or {})
        self._archive = _pack(self.files)

    def run(self, command: str) -> Result:
        bounds, text = self._bounds, command.encode(errors="replace")
        if b"\0" in text or len(text) > 100_000:
            return Result("", 2, "The command has a null byte, or is too long.")
        limits = [bounds.memory_mib << 10, bounds.processes, bounds.files_mib << 11, bounds.seconds]
        limits.append(bounds.output_bytes + 1)  # One more byte shows whether it was cut.
        script: list[str | bytes] = ["bash", "-c", _SCRIPT, "sandbox", text, *map(str, limits)]
        # Output goes to files and not pipes, so that the file size limit bounds how much can come back.
        with tempfile.TemporaryFile() as archive, tempfile.TemporaryFile() as said:
            process = _start(script, bounds, archive, said)
            with process, memory.bounded(process, bounds.memory_mib, _WRITABLE) as exceeded:
                try:
                    process.communicate(self._archive, timeout=bounds.seconds + 10)
                except subprocess.TimeoutExpired:
                    return Result("", _KILLED, "The command was stopped, and its changes are undone.")
                finally:
                    process.kill()
            if exceeded.is_set():
                notice = f"The command took more than {bounds.memory_mib} MiB of memory, and its changes are undone."
                return Result("", _KILLED, notice)
            archive.seek(0), said.seek(0)
            return self._result(process.returncode, said.read(bounds.output_bytes + 1), archive.read())

    def _result(self, status: int, output: bytes, archive: bytes) -> Result:
        bounds, notices = self._bounds, []
        if status == _KILLED:
            notices.append(f"The command was stopped after at most {bounds.seconds:g} s.")
        if len(output) > bounds.output_bytes:
            notices.append(f"The output was cut at {bounds.output_bytes} bytes.")
        try:
            self.files, self._archive = _unpack(archive, bounds.files_mib << 20), archive
        except (tarfile.TarError, ValueError):
            notices.append("The files could not be kept, and the command's changes are undone.")
        return Result(output[: bounds.output_bytes].decode(errors="replace"), status, " ".join(notices))


def require_sandbox() -> None:
    result = Sandbox().run("echo ready")
    if result != Result("ready\n", 0):
        raise SandboxError(
            "commands are refused, since the sandbox does not start; it needs bubblewrap 0.8 and unprivileged user "
            f"namespaces: {result.output.strip() or result.notice}"
        )


def _start(
    script: Sequence[str | bytes], bounds: Bounds, stdout: IO[bytes], stderr: IO[bytes]
) -> "subprocess.Popen[bytes]":
    if sys.platform != "linux":
        advice = "serve the environment on Linux, and give its URL to --env"
        raise SandboxError(f"commands are refused, since the sandbox is bubblewrap, which needs Linux: {advice}")
    bubblewrap = _bubblewrap(bounds)
    if not memory.can_count():
        raise SandboxError("commands are refused, since a kernel without CONFIG_PROC_CHILDREN hides their memory")
    try:
        allowed = compiled_filter()
    except OSError as error:
        raise SandboxError(f"commands are refused without a system-call filter: install libseccomp ({error})") from None
    # Root is exempt from the limit on processes. Popen's `user` would fork, and gRPC can then log into the output.
    as_nobody = [] if os.geteuid() else ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(allowed), file.seek(0)
        arguments = [*as_nobody, *bubblewrap, "--seccomp", str(file.fileno()), *script]
        try:
            return subprocess.Popen(
                arguments,
                env={},
                cwd="/",
                pass_fds=[file.fileno()],
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
            )
        except OSError as error:
            raise SandboxError(f"commands are refused, since bubblewrap cannot start: {error}") from None


def _bubblewrap(bounds: Bounds) -> list[str]:
    if not (program := shutil.which("bwrap")):
        raise SandboxError("commands are refused without a sandbox: install bubblewrap, so that bwrap is on PATH")
    options = "--unshare-all --unshare-user --disable-userns --die-with-parent --new-session --cap-drop ALL"
    options += f" --uid {NOBODY} --gid {NOBODY} --hostname sandbox --clearenv"
    options += " --setenv PATH /usr/bin:/bin --setenv HOME /work --setenv LC_ALL C.UTF-8"
    options += " --setenv MALLOC_ARENA_MAX 1"  # Or each thread would reserve 64 MiB of the address space.
    options += "".join(f" --ro-bind-try {path} {path}" for path in _PROGRAMS)
    options += "".join(f" --size {bounds.files_mib << 20} --tmpfs {path}" for path in _WRITABLE)
    # /dev/full replaces /dev/zero. It also reads as zeros, but cannot be mapped as shared memory, which the memory
    # limit would not count.
    options += " --proc /proc --dev /dev --dev-bind /dev/full /dev/zero"
    return [program, *f"{options} --remount-ro /dev --remount-ro / --chdir /work".split()]


def _pack(files: Files) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in sorted(files.items()):
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode = (tarfile.DIRTYPE, 0o755) if content is None else (tarfile.REGTYPE, 0o644)
            entry.size, entry.mtime = len(content or b""), 10**9
            archive.addfile(entry, io.BytesIO(content or b""))
    return buffer.getvalue()


def _unpack(packed: bytes, room: int) -> Files:
    """A symbolic link or a device reads as an empty file."""
    files: Files = {}
    with tarfile.open(fileobj=io.BytesIO(packed), mode="r:") as archive:
        for entry in archive:
            if (room := room - entry.size) < 0 or entry.size < 0:
                raise ValueError("too large")
            content = archive.extractfile(entry) if entry.isreg() else None
            linked = files.get(posixpath.normpath(entry.linkname), b"") if entry.islnk() else b""
            files[posixpath.normpath(entry.name)] = content.read() if content else None if entry.isdir() else linked
    files.pop(".", None)
    return files
