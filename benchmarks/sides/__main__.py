"""A side's process: runs the jobs that the harness sends, until the harness hangs up."""

import importlib
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from .turns import Turns

signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a service is stopped on the way out.
with Connection(int(sys.argv[1])) as channel, suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
    try:
        while True:
            function, arguments = channel.recv()
            module, _, name = function.rpartition(".")
            getattr(importlib.import_module(f"{__package__}.{module}"), name)(Turns(channel), **arguments)
            channel.send(False)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
