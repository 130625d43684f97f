"""Checks that llama.cpp can run a model, and then writes it one tensor at a time."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer

from .._merge.files import BaseFiles, own_end_tokens
from .._merge.model import Merge, merging
from ..chat import Renderer
from ..chat.template import remembered_template
from ..errors import BadRequestError
from ..protocol.packing import Packing
from ..v1.text_pb2 import ChatFormat
from . import ollama, template
from .architecture import Architecture, family_of
from .tensors import PRECISIONS, Layout, encoded, stored_type, text_parameters
from .vocabulary import Tokens


class GgufExport:
    def __init__(self, base_model: str, revision: str | None, chat_format: ChatFormat) -> None:
        """Refuses what cannot be converted, and needs none of the base model's weights for that."""
        self._base = base = BaseFiles(base_model, revision)
        with self._refusing():
            self._architecture = Architecture(family_of(base.config), base.settings().get_text_config())
            Packing.of(base.config)
            with base.loading():
                tokenizer = AutoTokenizer.from_pretrained(base.folder, trust_remote_code=False)
            self._renderer = renderer = Renderer(tokenizer, remembered_template(chat_format) or True)
            ends = [*chat_format.end_tokens, *renderer.end_tokens, *own_end_tokens(base.folder)]
            size = self._architecture.config.vocab_size
            self._tokens = Tokens(tokenizer, size, ends, template.sample_prompt(renderer))

    def write(
        self, config: dict[str, Any], weights: Path, file: Path, dtype: str, about: Mapping[str, str | list[str]]
    ) -> None:
        """`config` and `weights` are the adapter's, and `about` is more metadata."""
        architecture = self._architecture
        with (
            merging(self._base, config, weights, torch.float32) as merge,
            closing(gguf.GGUFWriter(file, architecture.name)) as writer,
            self._refusing(),
        ):
            kinds = {}
            for name, outline in self._tensors(merge, read=False):
                kinds[name] = kind = stored_type(name, outline.shape, dtype)
                size = int(np.prod(gguf.quant_shape_to_byte_shape(outline.shape, kind)))
                writer.add_tensor_info(name, outline.shape, np.dtype(np.float32), size, kind)
            self._describe(writer, dtype, about)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, tensor in self._tensors(merge, read=True):
                writer.write_tensor_data(encoded(name, tensor, kinds[name]))

    def modelfile(self, file_name: str) -> str | None:
        """What Ollama needs beside the file. None if its templates cannot say what the chat template says."""
        text = ollama.modelfile(file_name, self._renderer, self._tokens.lead, self._tokens.adds_bos)
        if text is None:
            logging.getLogger("tinsmith").warning(
                "the chat template cannot be put into Ollama's, so there is no Modelfile"
            )
        return text

    def _describe(self, writer: gguf.GGUFWriter, dtype: str, about: Mapping[str, str | list[str]]) -> None:
        writer.add_type(gguf.GGUFType.MODEL)
        writer.add_file_type(PRECISIONS[dtype][1])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_size_label(gguf.size_label(*writer.get_total_parameter_count()))
        writer.add_base_model_count(1)
        for key, value in about.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        self._architecture.describe(writer)
        self._tokens.describe(writer)
        writer.add_chat_template(template.for_llama_cpp(self._renderer, self._tokens.lead))

    def _tensors(self, merge: Merge, read: bool) -> Iterator[tuple[str, Tensor]]:
        """The file lists its tensors before their data. For that list, they need not be `read`."""
        layout, names = Layout(self._architecture), text_parameters(merge.outline, merge.unties)
        if (divisors := self._architecture.rope_divisors()) is not None:
            yield f"{gguf.TENSOR_NAMES[gguf.MODEL_TENSOR.ROPE_FREQS]}.weight", divisors
        values = merge.parameters(list(names)) if read else map(merge.outline.get_parameter, names)
        for name, value in zip(names.values(), values, strict=True):
            yield from layout.tensors(name, value)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except BadRequestError:
            raise
        except ValueError as error:
            raise BadRequestError(f"cannot write {self._base.name} as GGUF: {error}") from None
