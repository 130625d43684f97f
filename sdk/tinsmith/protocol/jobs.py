"""What clients and the service agree on about jobs."""

from ..v1 import jobs_pb2

PIECE_BYTES = 4 << 20
MAX_DATA_BYTES = 4 << 30
MAX_FILES = 1000
JOB_STATES: dict[jobs_pb2.JobState.ValueType, str] = {
    code: name.removeprefix("JOB_STATE_").lower() for name, code in jobs_pb2.JobState.items() if code
}
