"""Looking after the recipes that the service runs. `tinsmith.recipes.jobs.submit` hands one over."""

import io
import time
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC
from pathlib import Path
from typing import IO, cast

from .._transport import decode
from .._transport.connection import Connection
from .._transport.encode import build
from .._transport.paging import read_all
from ..errors import BadRequestError, RequestCancelledError, TinsmithError, from_proto
from ..protocol.jobs import JOB_STATES, PIECE_BYTES
from ..protocol.wire import show
from ..types import Job, JobState
from ..v1 import jobs_pb2 as pb
from ..v1.common_pb2 import Page

POLL_SECONDS = 0.5


class JobClient:
    """Its calls block. An operator may also see and cancel other tenants' jobs."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._call, self._stub = connection.call, connection.stub

    def upload(self, request: pb.CreateJobRequest, data: IO[bytes], on_sent: Callable[[int], object]) -> Job:
        """Create a job and send its data. `on_sent` is given the bytes so far."""
        created = self._call(self._stub.CreateJob, request)
        job = created.job
        try:
            offset = data.seek(created.received_bytes)
            while job.state == pb.JOB_STATE_UPLOADING:
                piece = pb.UploadJobDataRequest(job_id=job.id, offset=offset, data=data.read(PIECE_BYTES))
                job = self._call(self._stub.UploadJobData, piece).job
                on_sent(offset := data.tell())
        except KeyboardInterrupt:
            with suppress(TinsmithError):  # Its room in the storage quota is freed now, and not in an hour.
                self.cancel(job.id)
            raise
        return _job(job)

    def get(self, job_id: str) -> Job:
        return _job(self._call(self._stub.GetJob, build(pb.GetJobRequest, job_id=job_id)).job)

    def list(self, state: JobState | None = None, all_tenants: bool = False, limit: int | None = None) -> list[Job]:
        """Newest first."""
        codes = {name: code for code, name in JOB_STATES.items()}
        if state and state not in codes:
            raise BadRequestError(f"state is {show(state)}; it must be one of {', '.join(codes)}")

        def fetch(page: Page) -> Sequence[pb.Job]:
            request = pb.ListJobsRequest(
                page=page, state=codes.get(state or "", pb.JOB_STATE_UNSPECIFIED), all_tenants=all_tenants
            )
            return self._call(self._stub.ListJobs, request).jobs

        return [*map(_job, read_all(fetch, lambda job: job.id, limit))]

    def follow(self, job_id: str, on_line: Callable[[str], object] = lambda line: None) -> Job:
        """Wait until a job has finished, and pass on its log from the start, with a line for what it waits for.

        Raises the job's error if it failed, and `RequestCancelledError` if it was cancelled.
        """
        request, waiting_for = build(pb.ReadJobLogRequest, job_id=job_id), ""
        while True:
            log = self._call(self._stub.ReadJobLog, request)
            job, request.start = log.job, log.next
            for line in log.lines:
                on_line(line)
            if log.lines:
                continue
            if job.HasField("end_time"):
                break
            if job.waiting_for not in ("", waiting_for):
                on_line(f"waiting for {job.waiting_for}")
            waiting_for = job.waiting_for
            time.sleep(POLL_SECONDS)
        if job.state == pb.JOB_STATE_FAILED:
            raise from_proto(job.error)
        if job.state == pb.JOB_STATE_CANCELLED:
            saved = f"; its last checkpoint is {job.checkpoint_path}" if job.checkpoint_path else ""
            raise RequestCancelledError(f"{job.id} was cancelled{saved}")
        return _job(job)

    def download(self, job_id: str, folder: Path | str) -> None:
        """Write the recipe's folder, as it was at its last save, to a new or empty folder."""
        if Path(folder).exists() and any(Path(folder).iterdir()):
            raise BadRequestError(f"{folder} is not empty; give a new folder")
        archive = self._call(self._stub.GetJobFolder, build(pb.GetJobFolderRequest, job_id=job_id)).archive
        zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)

    def cancel(self, job_id: str) -> Job:
        """A running job first ends its step and saves. One that has ended stays as it is."""
        return _job(self._call(self._stub.CancelJob, build(pb.CancelJobRequest, job_id=job_id)).job)

    def delete(self, job_id: str) -> None:
        """Delete a job that has ended, with its log and its folder. Its runs and checkpoints stay."""
        self._connection.delete(self._stub.DeleteJob, build(pb.DeleteJobRequest, job_id=job_id))


def _job(job: pb.Job) -> Job:
    return Job(
        id=job.id,
        name=job.name,
        recipe=job.recipe,
        owner=job.owner,
        state=cast(JobState, JOB_STATES[job.state]),
        waiting_for=job.waiting_for or None,
        run=decode.training_run(job.run) if job.HasField("run") else None,
        path=job.checkpoint_path or None,
        steps=job.result.steps or None,
        metrics=dict(sorted(job.result.metrics.items())),
        best_path=job.result.best_path or None,
        stopped=job.result.stopped or None,
        error=job.error.message or None,
        attempts=job.attempts,
        created_at=job.create_time.ToDatetime(UTC),
        ended_at=job.end_time.ToDatetime(UTC) if job.HasField("end_time") else None,
        queue_place=job.queue_place or None,
    )
