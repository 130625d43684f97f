"""What the clients made from one `ServiceClient` share."""

import copy
import json
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..chat.template import remembered_template
from ..errors import InternalServerError
from ..protocol.wire import show
from ..v1 import service_pb2 as pb
from ..v1.text_pb2 import ChatFormat
from .connection import Connection
from .holds import SamplerHolds
from .leaving import WrittenRuns
from .sample_stream import SampleStream

_LOADING = threading.Lock()
"""Without this lock, one thread could see transformers half imported by another."""


class _Tokenizers(NamedTuple):
    version: str
    by_template: dict[str, Any]
    """The model's own template has the empty key."""


class Session:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.samples = SampleStream(connection)
        self.holds = SamplerHolds(connection)
        self.runs = WrittenRuns(connection.endpoint)
        self._tokenizers: dict[str, _Tokenizers] = {}

    def close(self) -> None:
        self.runs.flush()
        self.runs.release(self.connection)
        self.holds.end_all()
        self.connection.close()

    def tokenizer(self, base_model: str, chat_format: ChatFormat | None = None) -> Any:
        """The base model's tokenizer, fetched from the service so that it is the one the worker uses.

        That also works for a model in a folder on the service's machine. With a run's `chat_format`, the result is a
        copy that shares the vocabulary and has the run's template.

        Each call asks the service whether the tokenizer has changed, since a name can pass to another model.
        """
        held, template = self._current(base_model).by_template, remembered_template(chat_format) if chat_format else ""
        if template not in held:
            tokenizer = copy.copy(held[""])
            tokenizer.chat_template = template
            held.setdefault(template, tokenizer)
        return held[template]

    def _current(self, base_model: str) -> _Tokenizers:
        held = self._tokenizers.get(base_model)
        request = pb.GetTokenizerRequest(base_model=base_model, known_version=held.version if held else "")
        response = self.connection.call(self.connection.stub.GetTokenizer, request)
        if held and held.version == response.version:
            return held
        fresh = _Tokenizers(response.version, {"": self._unpack(base_model, response.files)})
        with _LOADING:  # Threads that asked at the same time share the first one's.
            if (held := self._tokenizers.get(base_model)) is None or held.version != fresh.version:
                self._tokenizers[base_model] = held = fresh
        return held

    def _unpack(self, base_model: str, files: Mapping[str, bytes]) -> Any:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name).resolve()
            for relative, content in files.items():
                path = (folder / relative).resolve()
                if not path.is_relative_to(folder):
                    raise InternalServerError(f"the service sent a tokenizer file named {show(relative)}")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            with _LOADING:
                tokenizer = _load_tokenizer(folder)
        tokenizer.name_or_path = base_model
        return tokenizer


def _load_tokenizer(folder: Path) -> Any:
    """Load with the class that saved the tokenizer where possible, since `AutoTokenizer` imports torch if installed."""
    import transformers

    name = json.loads((folder / "tokenizer_config.json").read_bytes()).get("tokenizer_class")
    kind: Any = getattr(transformers, str(name), None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedTokenizerBase)):
        kind = transformers.AutoTokenizer
    return kind.from_pretrained(folder, trust_remote_code=False)
