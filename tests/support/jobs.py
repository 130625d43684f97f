"""Jobs, and what they leave behind."""

import json
from contextlib import suppress

import psutil
from safetensors.numpy import load
from sqlalchemy import select

from tests.support.commands import read_rows, tinsmith_command
from tests.support.deployment import wait_for
from tinsmith.protocol.wire import CheckpointPath, pack_json
from tinsmith.v1 import jobs_pb2
from tinsmith_store.tables import Checkpoint

ROWS = b"".join(b'{"prompt": "%d?", "completion": "Tin"}\n' % n for n in range(20))
FOREVER = {"steps": 10**6, "save_every": 10**6, "rank": 2, "batch_size": 1}


def job_request(model, size=1, request_id="r", recipe="sft", files=(), **settings):
    files = [{"setting": "data", "name": "rows.jsonl", "size_bytes": size}, *files]
    settings = pack_json({"model": model} | settings)
    return jobs_pb2.CreateJobRequest(request_id=request_id, recipe=recipe, settings=settings, files=files)


def start(service, key, model, data=ROWS, **settings):
    """As any client could, without the SDK's checks."""
    with service.raw(key) as call:
        job = call("CreateJob", job_request(model, len(data), **settings)).job
        call("UploadJobData", jobs_pb2.UploadJobDataRequest(job_id=job.id, data=data))
    return job.id


def child_of(job_id, but=None):
    """The process of a job that this test's own service started."""

    def find():
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process != but and process.cmdline()[-1:] == [job_id]:
                    return process
        return None

    return wait_for(find)


def bits(service, path):
    """A checkpoint's weights and optimizer state."""
    with service.store.db.read() as session:
        blob = session.scalar(select(Checkpoint.blob).filter_by(**CheckpointPath.parse(path)._asdict()))
    return {name: tensor.tobytes() for name, tensor in load(service.store.blobs.get(blob)).items()}


def assert_same(service, detached, folder, local, out):
    """A job's result and downloaded folder against those of a local run."""
    assert bits(service, detached["path"]) == bits(service, local["path"])
    assert _untimed(folder) == _untimed(out)
    assert detached["metrics"] | {"seconds": 0} == local["metrics"] | {"seconds": 0}
    assert _hashes(folder) == _hashes(out)


def finish(service, job_id, folder):
    job = tinsmith_command(service, "jobs", "follow", job_id, "--json")
    tinsmith_command(service, "jobs", "download", job_id, folder)
    return job


def _untimed(folder):
    return [line | {"seconds": 0} for line in read_rows(folder / "metrics.jsonl")]


def _hashes(folder):
    settings = json.loads((folder / "state.json").read_text())["settings"]
    return {name: value for name, value in settings.items() if name.endswith("SHA-256")}
