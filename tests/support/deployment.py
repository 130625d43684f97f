"""What tests do with a service in either mode."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import grpc
import psutil
from sqlalchemy import select, update

import tinsmith
from tinsmith.protocol.wire import CheckpointPath
from tinsmith.v1 import admin_pb2
from tinsmith.v1.service_pb2_grpc import TinsmithServiceStub
from tinsmith_store.tables import Checkpoint, WorkerReport
from tinsmith_worker.host.allocator import TUNABLES

FAULTS = Path(__file__).with_name("faults")


class Deployment:
    """Subclasses give `url`, `http_url`, `urls` and `http_urls` of all replicas, `key` and `home`."""

    warm_start = None
    """Gives the socket of a server from `warm_starts`, if workers are to come from one."""

    @property
    def faults(self):
        """See faults/sitecustomize.py."""
        (folder := self.home / "faults").mkdir(parents=True, exist_ok=True)
        return folder

    def fault_environment(self):
        path = [str(FAULTS), *filter(None, [os.environ.get("PYTHONPATH")])]
        warm = {"WARM_START_SOCKET": Deployment.warm_start()} if Deployment.warm_start else {}
        return {"FAULTS": str(self.faults), "PYTHONPATH": os.pathsep.join(path), **warm}

    def worker_behind(self, pid):
        """The process that does the work of the one that was started as a worker."""
        note = self.faults / f"{pid}.worker"
        return psutil.Process(int(wait_for(lambda: note.exists() and note.read_text())) if self.warm_start else pid)

    @contextmanager
    def fault(self, name, content=""):
        (self.faults / name).write_text(str(content))
        try:
            yield
        finally:
            (self.faults / name).unlink(missing_ok=True)

    def date_reports(self, seconds):
        """Make the workers' reports as if written that many seconds from now. A frozen worker's stays so."""
        with self.store.db.write() as session:
            session.execute(update(WorkerReport).values(at=time.time() + seconds))

    def damage(self, path):
        """Make a checkpoint's weights unreadable."""
        with self.store.db.read() as session:
            blob = session.scalar(select(Checkpoint.blob).filter_by(**CheckpointPath.parse(path)._asdict()))
        self.overwrite_blob(blob, b"damaged")
        return path

    def client(self, key=None):
        return tinsmith.ServiceClient(base_url=self.url, api_key=key or self.key)

    def new_key(self, tenant, role="member", **quotas):
        """Makes the tenant if it is new."""
        with self.raw() as call:
            made = call("CreateApiKey", admin_pb2.CreateApiKeyRequest(tenant=tenant, role=f"ROLE_{role.upper()}"))
            call("SetQuotas", admin_pb2.SetQuotasRequest(tenant=tenant, quotas=quotas))
        return made.key

    def tenant(self, name, **quotas):
        return self.client(self.new_key(name, **quotas))

    @contextmanager
    def raw(self, key=None, url=None):
        """`call(METHOD, request)` without the SDK. An empty key sends none."""
        key = self.key if key is None else key
        with grpc.insecure_channel((url or self.url).removeprefix("grpc://")) as channel:
            stub, metadata = TinsmithServiceStub(channel), [("authorization", f"Bearer {key}")] if key else []
            yield lambda method, request: getattr(stub, method)(request, metadata=metadata, timeout=60)


@contextmanager
def warm_starts():
    """See faults/warm_start.py."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address := f"{folder}/socket")
        listener.listen()
        command = [sys.executable, FAULTS / "warm_start.py", str(listener.fileno())]
        environment = os.environ | {"GLIBC_TUNABLES": ":".join(TUNABLES)}
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=environment):
            listener.close()
            yield address


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value
