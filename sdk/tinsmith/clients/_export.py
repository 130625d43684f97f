"""Writing a checkpoint as a PEFT adapter, a merged model or a GGUF file, each with a model card. These calls block."""

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from .._transport.connection import Connection
from .._transport.encode import build
from .._transport.tls import FilePath
from ..chat.template import remembered_template
from ..errors import BadRequestError, TinsmithError
from ..extras import require_extra
from ..protocol.wire import show
from ..systems.files import put_in_place
from ..v1 import checkpoints_pb2 as pb
from ._adapter_files import CONFIG, TEMPLATE, WEIGHTS, download
from ._model_card import ModelCard, read_held_out

MERGE_DTYPES = ("float32", "bfloat16", "float16")
GGUF_DTYPES = (*MERGE_DTYPES, "q8_0")
CARD = "README.md"


class Written(NamedTuple):
    path: Path
    """What to load: the folder, or the GGUF file."""
    folder: Path
    files: list[str]


def export(
    connection: Connection,
    path: str,
    output: FilePath,
    merge: bool,
    gguf: bool,
    base_model: FilePath | None,
    dtype: str | None,
) -> Written:
    output = Path(output).expanduser()
    is_file = output.suffix.lower() == ".gguf" and not output.is_dir()
    if is_file and not gguf:
        raise BadRequestError(f"{output} names a GGUF file; ask for one with gguf (--gguf), or give a folder")
    if is_file and ('"' in output.name or not output.name.isprintable()):
        raise BadRequestError(f"a Modelfile cannot name the file {show(output.name)}; give a plainer name")
    _require_precision(dtype, GGUF_DTYPES if gguf else MERGE_DTYPES if merge else ())
    if gguf:
        require_extra("gguf", "writing GGUF", ["gguf", "torch"])
    elif merge:
        require_extra("recipes", "merging", ["torch"])
    source = _Source(connection, path, base_model, dtype or "float32")
    folder, names = output, ["model.gguf", "Modelfile", CARD]
    if is_file:
        folder, names = output.parent, [output.name, f"{output.stem}.Modelfile", f"{output.stem}.md"]
    with _staged(folder, names if is_file else None) as staging:
        if gguf:
            source.write_gguf(*(staging / name for name in names))
        elif merge:
            source.write_merged(staging)
        else:
            source.write_adapter(staging)
        files = sorted(file.name for file in staging.iterdir())
    return Written(folder / names[0] if gguf else folder, folder, files)


class _Source:
    def __init__(self, connection: Connection, path: str, base_model: FilePath | None, dtype: str) -> None:
        found = connection.call(connection.stub.GetCheckpoint, build(pb.GetCheckpointRequest, path=path))
        self._connection, self._path, self._dtype, self._renames = connection, path, dtype, bool(base_model)
        self._checkpoint, self._format = found.checkpoint, found.chat_format
        own = found.checkpoint.base_model
        self._base = os.fspath(base_model or own)
        self._revision = found.base_revision if self._base == own else ""  # A commit of the service's base model.
        held_out = read_held_out(connection, found.checkpoint)
        self._card = ModelCard(found.checkpoint, [self._base, own], self._revision, held_out)

    def write_adapter(self, folder: Path) -> None:
        download(self._connection, self._path, folder)
        if self._renames:
            _write(folder / CONFIG, json.dumps(self._config_in(folder), indent=2) + "\n")
        # An encrypted export gets no template and no card, which would be its only readable files.
        if (folder / CONFIG).exists():
            _write(folder / TEMPLATE, remembered_template(self._format))
            _write(folder / CARD, self._card.markdown("peft", "float32"))

    def write_merged(self, folder: Path) -> None:
        from .._merge import merge_adapter

        with self._adapter(folder) as (config, weights):
            template = remembered_template(self._format)
            merge_adapter(config, weights, folder, self._dtype, template, self._format.end_tokens)
        _write(folder / CARD, self._card.markdown("transformers", self._dtype))

    def write_gguf(self, file: Path, modelfile: Path, card: Path) -> None:
        if self._checkpoint.lora.scalar_head:
            raise BadRequestError(
                f"{self._path} has a scalar head, and a GGUF file is for a language model; "
                "export it with merge (--merge), or remove the head and save again"
            )
        from .._gguf import GgufExport

        model = GgufExport(self._base, self._revision or None, self._format)
        with self._adapter(file.parent) as (config, weights):
            model.write(config, weights, file, self._dtype, self._card.gguf_metadata(self._dtype))
        _write(modelfile, model.modelfile(file.name))
        _write(card, self._card.markdown("gguf", self._dtype))

    @contextmanager
    def _adapter(self, within: Path) -> Iterator[tuple[dict[str, Any], Path]]:
        """Its config, and a temporary file with its weights."""
        with tempfile.TemporaryDirectory(dir=within) as name:
            download(self._connection, self._path, folder := Path(name))
            yield self._config_in(folder), folder / WEIGHTS

    def _config_in(self, folder: Path) -> dict[str, Any]:
        if not (folder / CONFIG).exists():
            raise BadRequestError(
                f"{self._path} is exported encrypted, so it cannot be merged or given another base model"
            )
        config: dict[str, Any] = json.loads((folder / CONFIG).read_bytes())
        if config["base_model_name_or_path"] != self._base:
            config.pop("revision", None)
        return config | {"base_model_name_or_path": self._base}


def _require_precision(dtype: str | None, offered: Sequence[str]) -> None:
    if dtype is not None and not offered:
        raise BadRequestError("dtype is for a merged model or a GGUF file; an adapter is always written in float32")
    if dtype not in (None, *offered):
        raise BadRequestError(f"dtype is {show(dtype)}; it must be one of {', '.join(offered)}")


def _write(file: Path, text: str | None) -> None:
    if text:
        file.write_text(text, encoding="utf-8", newline="")


@contextmanager
def _staged(folder: Path, names: Sequence[str] | None) -> Iterator[Path]:
    """Yield a staging folder, whose files move into `folder` once all are complete.

    `folder` must lack the `names`, or without them be empty. The staging folder is inside it, since it may be a mount
    point.
    """
    made: list[Path] = []
    try:
        made = [each for each in (folder, *folder.parents) if not each.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        _require_room(folder, names)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name:
            yield (staging := Path(name))
            _require_room(folder, names, but=staging.name)
            for file in list(staging.iterdir()):
                put_in_place(file, folder / file.name)
        made = []
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror or error
        raise TinsmithError(f"cannot write to {folder}: {reason}") from None
    finally:
        for each in made:
            with suppress(OSError):
                each.rmdir()


def _require_room(folder: Path, names: Sequence[str] | None, but: str = "") -> None:
    for name in names or (entry.name for entry in folder.iterdir() if entry.name != but):
        if os.path.lexists(folder / name):
            advice = "another name" if names else "a new or empty folder"
            raise BadRequestError(f"{folder} already holds {show(name)}; give {advice}")
