"""An embedding model. Sentence Transformers applies its pooling, normalization and measure of similarity."""

import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..chat.messages import whole_characters
from ..errors import BadRequestError
from ..extras import require_extra

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer
    from tokenizers import Tokenizer

DEFAULT_MODEL = "intfloat/e5-small-v2"
LONGEST = 8192
_PROBE = "The quick brown fox, 1 of 20, jumps over the lazy dog."
_E5 = re.compile(r"(?<![a-z0-9])e5-(small|base|large)(?!-instruct)[^/]*$", re.I)
"""These models were trained with prefixes that only their model cards name."""
_LOCK = threading.Lock()
"""Episodes' threads share a model, and its tokenizer keeps state from call to call."""


@dataclass(frozen=True)
class Embedder:
    model: str
    """A name on the Hugging Face hub, or the absolute path of a folder."""
    query_prefix: str
    passage_prefix: str

    @classmethod
    def open(cls, model: str, query_prefix: str | None = None, passage_prefix: str | None = None) -> "Embedder":
        """A prefix that is not given is the model's own."""
        model = str(folder.resolve()) if (folder := Path(model).expanduser()).is_dir() else model
        loaded = _load(model)
        prompts = {"query": "query: ", "passage": "passage: "} if _E5.search(model) else {}
        prompts |= {name: prompt for name, prompt in loaded.prompts.items() if prompt}

        def own(*names: str) -> str:
            return next((prompts[name] for name in (*names, loaded.default_prompt_name) if name in prompts), "")

        return cls(
            model,
            own("query") if query_prefix is None else query_prefix,
            own("document", "passage", "corpus") if passage_prefix is None else passage_prefix,
        )

    def count(self, text: str) -> int:
        return len(_tokenizer(self.model).encode(text, add_special_tokens=False))

    def room(self) -> int:
        """The most tokens of a text that the model reads whole. A static model has no limit of its own."""
        taken = max(len(_tokenizer(self.model).encode(prefix)) for prefix in (self.query_prefix, self.passage_prefix))
        return int(min(_load(self.model).max_seq_length or LONGEST, LONGEST)) - taken

    def cut(self, text: str, tokens: int) -> list[str]:
        """Pieces of at most `tokens`, which end with a paragraph if they can, or else a line, a sentence or a word."""
        from semantic_text_splitter import TextSplitter

        return TextSplitter.from_callback(self.count, tokens).chunks(text)

    def embed(self, texts: Sequence[str], queries: bool) -> np.ndarray:
        """A text that the model cannot read whole gets the mean of its pieces' vectors, so that its end counts too."""
        model, room = _load(self.model), self.room()
        encode = model.encode_query if queries else model.encode_document
        prefix = self.query_prefix if queries else self.passage_prefix
        pieces = [(self.count(text) > room and self.cut(text, room)) or [text] for text in map(whole_characters, texts)]
        with _LOCK:
            vectors = encode([piece for own in pieces for piece in own], prompt=prefix, show_progress_bar=False)
        ends = np.cumsum([len(own) for own in pieces])
        return np.stack([own.mean(0) for own in np.split(np.asarray(vectors, np.float32), ends[:-1])])

    def probe(self) -> np.ndarray:
        """The vector of a fixed text, which tells whether a name still stands for the same model."""
        return np.asarray(self.embed([_PROBE], queries=False)[0])

    def similarities(self, message: str, vectors: np.ndarray) -> np.ndarray:
        return np.asarray(_load(self.model).similarity(_query(self, message), vectors)[0])


@lru_cache(1024)
def _query(embedder: Embedder, message: str) -> np.ndarray:
    """Embedded alone, since its neighbours in a batch would change the last bits, and with them the order of a tie."""
    return embedder.embed([message], queries=True)


@lru_cache(4)
def _load(model: str) -> "SentenceTransformer":
    require_extra("retrieval", "an embedding model", ["sentence_transformers", "semantic_text_splitter"])
    from sentence_transformers import SentenceTransformer

    try:
        return SentenceTransformer(model, device="cpu")  # A worker on this machine may have claimed the GPU's memory.
    except Exception as error:  # The hub's client, Transformers and safetensors share no error class.
        raise BadRequestError(f"cannot load the embedding model {model}: {error}") from None


@lru_cache(4)
def _tokenizer(model: str) -> "Tokenizer":
    """A copy for counting, since the model's own truncates and pads."""
    from tokenizers import Tokenizer

    own = _load(model).tokenizer
    copy: Tokenizer = Tokenizer.from_str(getattr(own, "backend_tokenizer", own).to_str())
    copy.no_truncation()
    copy.no_padding()
    return copy
