"""What the clients made from one `ServiceClient` share."""

import copy
import json
import tempfile
import threading
from pathlib import Path
from typing import Any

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


class Session:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.samples = SampleStream(connection)
        self.holds = SamplerHolds(connection)
        self.runs = WrittenRuns(connection.endpoint)
        self._tokenizers: dict[tuple[str, str], Any] = {}

    def close(self) -> None:
        self.runs.flush()
        self.runs.release(self.connection)
        self.holds.end_all()
        self.connection.close()

    def tokenizer(self, base_model: str, chat_format: ChatFormat | None = None) -> Any:
        """The base model's tokenizer, fetched from the service so that it is the one the worker uses.

        That also works for a model in a folder on the service's machine. With a run's `chat_format`, the result is a
        copy that shares the vocabulary and has the run's template.
        """
        key = base_model, remembered_template(chat_format) if chat_format else ""
        if key not in self._tokenizers:
            tokenizer = copy.copy(self.tokenizer(base_model)) if key[1] else self._fetch_tokenizer(base_model)
            tokenizer.chat_template = key[1] or tokenizer.chat_template
            self._tokenizers.setdefault(key, tokenizer)
        return self._tokenizers[key]

    def _fetch_tokenizer(self, base_model: str) -> Any:
        request = pb.GetTokenizerRequest(base_model=base_model)
        files = self.connection.call(self.connection.stub.GetTokenizer, request).files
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
