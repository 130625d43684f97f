"""Moving an adapter between the service and a folder. These calls block."""

import json
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from .._transport.connection import Connection
from .._transport.encode import build
from .._transport.tls import FilePath
from ..data.files import read_text
from ..errors import BadRequestError, InternalServerError
from ..protocol.wire import show
from ..v1 import checkpoints_pb2 as pb
from ..v1 import runs_pb2
from ..v1.text_pb2 import ChatFormat

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TEMPLATE = "chat_template.jinja"
PIECE_BYTES = 1 << 20


def upload(connection: Connection, adapter_dir: FilePath, **fields: Any) -> runs_pb2.Checkpoint:
    folder = Path(adapter_dir).expanduser()
    if not folder.is_dir():
        raise BadRequestError(f"{folder} is not a folder; give the one that holds {CONFIG} and {WEIGHTS}")
    if not (folder / WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
        raise BadRequestError(
            f"{folder} has adapter_model.bin, a pickle, which could run code when it is read; "
            "save the adapter again with safe_serialization=True"
        )
    try:
        text = (folder / CONFIG).read_bytes()
        config = text.decode(json.detect_encoding(text))
        (folder / WEIGHTS).open("rb").close()
    except OSError as error:
        raise BadRequestError(f"cannot read {error.filename}: {error.strerror}") from None
    except UnicodeError as error:
        raise BadRequestError(f"{folder / CONFIG} is not UTF-8: {error}") from None
    if (folder / TEMPLATE).exists():
        fields["chat_format"] = ChatFormat(template=read_text(folder / TEMPLATE))
    header = build(pb.ImportHeader, request_id=uuid.uuid4().hex, adapter_config=config, **fields)

    def messages() -> Iterator[pb.ImportAdapterRequest]:
        yield pb.ImportAdapterRequest(header=header)
        with (folder / WEIGHTS).open("rb") as file:
            while piece := file.read(PIECE_BYTES):
                yield pb.ImportAdapterRequest(data=piece)

    response = connection.retrying(lambda: connection.stub.ImportAdapter(messages(), metadata=connection.metadata))
    return response.checkpoint


def download(connection: Connection, path: str, folder: Path) -> None:
    request = build(pb.ExportCheckpointRequest, path=path)
    connection.retrying(lambda: _download(connection, request, folder))


def _download(connection: Connection, request: pb.ExportCheckpointRequest, folder: Path) -> None:
    for stale in folder.iterdir():  # Left by an attempt that was cut off.
        stale.unlink()
    files: dict[str, IO[bytes]] = {}
    with ExitStack() as stack:
        pieces = connection.stub.ExportCheckpoint(request, metadata=connection.metadata)
        stack.callback(pieces.cancel)
        for piece in pieces:
            if (name := piece.file_name) not in files:
                if name.removesuffix(".age") not in (CONFIG, WEIGHTS):
                    raise InternalServerError(f"the service sent a file named {show(name)}")
                files[name] = stack.enter_context((folder / name).open("wb"))
            files[name].write(piece.data)
