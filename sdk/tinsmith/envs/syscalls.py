"""The system calls that a sandboxed command may make, compiled for this machine by libseccomp."""

import ctypes
import errno
import mmap
import os
import socket
import sys
import tempfile
from functools import cache

# Left out are the kernel's large and seldom used parts, such as io_uring, BPF, keyrings, ptrace and namespaces, and
# memory that belongs to no process and so could not be counted: memfd, System V's and POSIX's queues and segments.
# Each architecture has only some of these names.
_ALLOWED = """
    read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 lseek sendfile copy_file_range
    open openat creat close close_range dup dup2 dup3 pipe pipe2 fcntl flock ioctl
    fsync fdatasync sync_file_range fadvise64 fallocate truncate ftruncate
    stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 getdents getdents64 getcwd chdir fchdir
    mkdir mkdirat rmdir rename renameat renameat2 link linkat symlink symlinkat readlink readlinkat unlink unlinkat
    mknod mknodat chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat umask utime utimes utimensat futimesat
    getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr
    select pselect6 poll ppoll epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2 eventfd eventfd2
    inotify_init inotify_init1 inotify_add_watch inotify_rm_watch
    brk munmap mremap mprotect madvise msync mincore membarrier get_mempolicy
    fork vfork clone execve execveat exit exit_group wait4 waitid pidfd_open pidfd_send_signal
    arch_prctl prctl set_tid_address set_robust_list rseq futex restart_syscall riscv_flush_icache riscv_hwprobe
    getpid getppid gettid getpgid getpgrp setpgid getsid setsid capget
    getuid geteuid getresuid getgid getegid getresgid getgroups setuid setreuid setresuid setgid setregid setresgid
    getrlimit setrlimit prlimit64 getrusage getpriority setpriority getcpu uname sysinfo times getrandom
    sched_yield sched_getaffinity sched_setaffinity sched_getparam sched_getscheduler
    sched_get_priority_max sched_get_priority_min
    kill tkill tgkill pause sigaltstack signalfd signalfd4 sigreturn rt_sigreturn rt_sigaction rt_sigprocmask
    rt_sigpending rt_sigsuspend rt_sigtimedwait rt_sigqueueinfo rt_tgsigqueueinfo
    time gettimeofday clock_gettime clock_getres nanosleep clock_nanosleep alarm getitimer setitimer
    timer_create timer_settime timer_gettime timer_getoverrun timer_delete
    timerfd_create timerfd_settime timerfd_gettime
    socketpair bind listen accept accept4 connect shutdown getsockname getpeername getsockopt setsockopt
    sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg
"""
_ALLOW = 0x7FFF0000
_REFUSE = 0x00050000 | errno.ENOSYS
"""Refused calls fail with ENOSYS, as on an older kernel, so that libraries fall back on allowed calls."""
_MASKED_EQUAL = 7


class _Condition(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("comparison", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    return library


def number_of(name: str) -> int:
    """Negative if this machine has no such call."""
    return int(_library().seccomp_syscall_resolve_name(name.encode()))


@cache
def compiled_filter() -> bytes:
    """The filter for bubblewrap's `--seccomp`. It kills a program that uses another architecture's system calls."""
    if sys.platform != "linux":
        raise NotImplementedError
    rules: list[tuple[str, _Condition | None]] = [(name, None) for name in _ALLOWED.split()]
    for family in (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6):
        rules.append(("socket", _Condition(0, _MASKED_EQUAL, 0xFFFFFFFF, family)))
    # A mapping that is both shared and anonymous keeps its pages after every process has let go of them.
    for flag in (mmap.MAP_SHARED, mmap.MAP_ANONYMOUS):
        rules.append(("mmap", _Condition(3, _MASKED_EQUAL, flag, 0)))
    library = _library()
    context = ctypes.c_void_p(library.seccomp_init(_REFUSE))
    try:
        for name, condition in rules:
            if (number := number_of(name)) >= 0:
                conditions = (1, ctypes.byref(condition)) if condition else (0, None)
                _check(library.seccomp_rule_add_array(context, _ALLOW, number, *conditions))
        with tempfile.TemporaryFile() as file:
            _check(library.seccomp_export_bpf(context, file.fileno()))
            file.seek(0)
            return file.read()
    finally:
        library.seccomp_release(context)


def _check(status: int) -> None:
    if status < 0:
        raise OSError(-status, f"libseccomp failed: {os.strerror(-status)}")
