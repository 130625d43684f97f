"""Writes the base model's tensors one file at a time, under their own names, with the adapter added."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from ..errors import BadRequestError, TinsmithError
from ..protocol.packing import Packing
from ..protocol.peft_names import HEAD, PREFIX, expert_wrappers
from . import files
from .sources import Sources


def merge_adapter(
    config: dict[str, Any], weights: Path, folder: Path, dtype: str, template: str, end_tokens: Sequence[int]
) -> None:
    """Write the base model, with the adapter merged in, to `folder`.

    A non-empty `template` replaces the base model's chat template, and `end_tokens` are added to its EOS tokens.
    """
    base = files.BaseFiles(config["base_model_name_or_path"], config.get("revision"))
    with merging(base, config, weights, getattr(torch, dtype)) as merge:
        folder.mkdir(exist_ok=True)
        base.copy_to(folder)
        _write(merge, base, folder)
    changes: dict[str, Any] = {}
    if merge.scores:
        name = type(merge.outline).__name__
        changes = {"architectures": [name], "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
        (folder / GENERATION_CONFIG_NAME).unlink(missing_ok=True)
    else:
        files.add_end_tokens(folder, end_tokens)
    files.set_config(folder, dtype, merge.unties, changes)
    if template:
        files.set_template(folder, template)


@contextmanager
def merging(base: files.BaseFiles, config: dict[str, Any], weights: Path, dtype: torch.dtype) -> Iterator["Merge"]:
    """Open the base model's weights, and those of the adapter that `config` describes."""
    with ExitStack() as stack:
        try:
            outline, packing = _outline(config, base.settings()), Packing.of(base.config)
            shards, adapter = base.open_weights(stack), stack.enter_context(safe_open(weights, "pt"))
            yield Merge(config, adapter, outline, shards, packing, dtype)
        except BadRequestError:
            raise
        except ValueError as error:
            raise BadRequestError(f"cannot merge into {base.name}: {error}") from None


def _outline(config: dict[str, Any], settings: Any) -> Any:
    """The class that the adapter is for, without weights."""
    name, wanted = config["base_model_name_or_path"], config.get("auto_mapping", {}).get("base_model_class")
    if wanted is None:
        raise TinsmithError("the service does not say which class the adapter is for; upgrade it to the SDK's release")
    if config["task_type"] == "SEQ_CLS":
        if type(settings) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            raise BadRequestError(
                f"transformers has no sequence classifier for {name} ({settings.model_type}), so a checkpoint with a "
                "scalar head cannot be merged; remove the head and save again"
            )
        settings.num_labels = 1
    if (model_class := getattr(transformers, wanted, None)) is None:
        raise TinsmithError(f"the installed transformers lacks {wanted}; upgrade it to merge into {name}")
    with torch.device("meta"):
        if wanted.startswith("AutoModel"):
            return model_class.from_config(settings, trust_remote_code=False, attn_implementation="eager")
        for own in (settings, settings.get_text_config()):
            if isinstance(own, model_class.config_class):
                return model_class._from_config(own, attn_implementation="eager")
    raise BadRequestError(f"{name} is not the adapter's base model: it is a {settings.model_type}, and no {wanted}")


def _write(merge: "Merge", base: files.BaseFiles, folder: Path) -> None:
    weight_map: dict[str, str] = {}
    size = 0
    for file in base.weights:
        tensors = dict(merge.tensors_of(file))
        try:
            save_file(tensors, folder / file, {"format": "pt"})
        except SafetensorError as error:
            raise TinsmithError(f"cannot write the merged model: {error}") from None
        shutil.copymode(folder / CONFIG_NAME, folder / file)  # safetensors makes it private, whatever the umask.
        weight_map |= dict.fromkeys(tensors, file)
        size += sum(tensor.nbytes for tensor in tensors.values())
        del tensors
    if base.index:
        files.write_json(folder / base.index, {"metadata": {"total_size": size}, "weight_map": weight_map})


class Merge:
    """Keys are the names of a checkpoint's tensors, and parameters those of the model that transformers makes of it."""

    def __init__(
        self,
        config: dict[str, Any],
        adapter: Any,
        outline: Any,
        shards: dict[str, Any],
        packing: Packing,
        dtype: torch.dtype,
    ) -> None:
        self._adapter, self.outline, self._dtype = adapter, outline, dtype
        self._scale = config["lora_alpha"] / config["r"]  # An export's patterns give every layer this scale.
        self._wrong = f"{config['base_model_name_or_path']} is not the adapter's base model"
        self.scores, self.unties = config["task_type"] == "SEQ_CLS", False
        file_of = {key: file for file, shard in shards.items() for key in shard.keys()}  # noqa: SIM118
        self._stored = {key: shards[file].get_slice(key) for key, file in file_of.items()}
        self._unread = packing.unpack(self._stored, torch.float32)
        self._file_of = {key: file_of.get(key) or file_of[f"{key}_blocks"] for key in self._unread}
        self._modules = {f"{site}.weight": site for site in config["target_modules"]}
        """PEFT's module for each adapted parameter."""
        self._modules |= expert_wrappers(config.get("target_parameters", ()))
        self._added: set[str] = set()
        self._key_prefix = ""
        self._sources = Sources(outline, self._unread)
        self._embedding = self._embedding_key()
        if self.scores:
            self._replace_unembedding()
        else:
            self._untie()
        self._sources = Sources(outline, self._unread)
        self._group_of = self._find_adapted()
        self._merged: dict[str, Tensor] = {}
        """Tensors that were merged with others of their group, and wait for their turn to be written."""

    def tensors_of(self, file: str) -> Iterator[tuple[str, Tensor]]:
        for key in (key for key in self._unread if self._file_of[key] == file):
            if key in self._group_of and key not in self._merged:
                self._merged |= self._merge_group(self._group_of[key])
            tensor = self._merged.pop(key) if key in self._merged else self._unread[key][...]
            if tensor.is_floating_point():
                tensor = tensor.to(self._dtype_of(key), copy=True)
            yield key if key in self._added else self._key_prefix + key, tensor

    def parameters(self, names: Sequence[str]) -> Iterator[Tensor]:
        """The merged values of these parameters, in float32 and in the layout that transformers gives them."""
        group_of, shapes = self._groups(), {name: each.shape for name, each in self.outline.state_dict().items()}
        embedding = self._sources.parameter_of(self._embedding)
        group_of.setdefault(self._weight_name(self.outline.get_input_embeddings()), embedding)
        if lacking := [name for name in names if name not in group_of]:
            raise BadRequestError(f"{self._wrong}: it lacks {lacking[0]}")
        for name in names:
            keys = self._sources.groups[group := group_of[name]]
            adapted = keys[0] in self._group_of
            tensors = self._merge_group(group) if adapted else {key: self._unread[key][...] for key in keys}
            if (value := self._sources.loaded(group, tensors, name)).shape != shapes[name]:
                raise ValueError(f"its {name} has the shape {[*value.shape]}, and its config says {[*shapes[name]]}")
            yield value.float()

    def _dtype_of(self, key: str) -> torch.dtype:
        """What a 16-bit checkpoint keeps in float32, such as a router's bias, needs the precision."""
        kept = (
            key in self._stored and self._stored[key].get_dtype() == "F32" != self._stored[self._embedding].get_dtype()
        )
        return torch.float32 if kept else self._dtype

    def _weight_name(self, module: Any) -> str:
        return next(f"{name}.weight" for name, each in self.outline.named_modules() if each is module)

    def _embedding_key(self) -> str:
        """A tied checkpoint may hold the matrix under either of its names."""
        weight = self.outline.get_input_embeddings().weight
        names = [name for name, each in self.outline.named_parameters(remove_duplicate=False) if each is weight]
        if (found := next((name for name in names if name in self._sources.groups), None)) is None:
            raise BadRequestError(f"{self._wrong}: it lacks {names[0]}")
        return self._sources.groups[found][0]

    def _untie(self) -> None:
        """Give an adapted unembedding its own matrix, so that the input embedding stays as it is."""
        head, embedding = self.outline.get_output_embeddings(), self.outline.get_input_embeddings()
        self.unties = head.weight is embedding.weight and self._weight_name(head) in self._modules
        for name in map(self._weight_name, (head, embedding) if self.unties else ()):
            if name not in self._sources.groups:
                # Some wrappers' checkpoints have language_model.model.embed_tokens and language_model.lm_head.
                beside = f"{self._embedding.partition('.')[0]}.{name}"
                fits = ".model." in self._embedding and self._sources.parameter_of(beside) == name
                self._add(beside if fits else name, self._unread[self._embedding])

    def _replace_unembedding(self) -> None:
        for key in [key for key in self._unread if f".{key}".endswith(".lm_head.weight")]:
            del self._unread[key]
        self._modules = {name: site for name, site in self._modules.items() if site.rpartition(".")[2] != "lm_head"}
        self._add(HEAD, self._adapter.get_slice(PREFIX + HEAD))

    def _add(self, key: str, unread: Any) -> None:
        self._unread[key], self._file_of[key] = unread, self._file_of[self._embedding]
        self._added.add(key)
        # GPT-2's checkpoint is that of the model without a head. With one, transformers 4 needs the others' prefix.
        prefix = f"{self.outline.base_model_prefix}."
        if self._sources.parameter_of(self._embedding) == prefix + self._embedding:
            self._key_prefix = prefix

    def _groups(self) -> dict[str, str]:
        """The group of each parameter."""
        return {name: group for group in self._sources.groups for name in self._sources.parameters_of(group)}

    def _find_adapted(self) -> dict[str, str]:
        """The group of each key that the adapter changes."""
        group_of, parameters = self._groups(), self.outline.state_dict()
        for name, site in self._modules.items():
            if name not in group_of or name not in parameters:
                raise BadRequestError(f"{self._wrong}: it has no layer {site}")
        groups = {group_of[name] for name in self._modules}
        return {key: group for group in groups for key in self._sources.groups[group]}

    def _merge_group(self, group: str) -> dict[str, Tensor]:
        tensors = {key: self._unread[key][...] for key in self._sources.groups[group]}
        flat = torch.cat([tensor.flatten() for tensor in tensors.values()]).float()
        for name, positions in self._sources.positions(group, tensors).items():
            if name in self._modules:
                self._add_update(flat, name, positions)
        pieces = flat.split([tensor.numel() for tensor in tensors.values()])
        return {key: piece.view(tensors[key].shape) for key, piece in zip(tensors, pieces, strict=True)}

    def _add_update(self, flat: Tensor, name: str, positions: Tensor) -> None:
        a, b = (self._adapter.get_tensor(f"{PREFIX}{self._modules[name]}.lora_{letter}.weight") for letter in "AB")
        module = self.outline.get_submodule(name.rpartition(".")[0])
        # One matrix for each expert, and a plain layer as a single expert.
        stack = positions if positions.dim() == 3 else positions[None]
        transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
        positions_EOI = stack.mT if transposed else stack
        if positions_EOI.shape[1:] != (len(b), a.shape[1]) or len(a) % len(stack):
            raise BadRequestError(f"{self._wrong}: the adapter does not fit its {name}, of shape {[*positions.shape]}")
        a_ERI, b_EOR = a.view(len(stack), -1, a.shape[1]), b.view(len(b), -1, len(stack)).permute(2, 0, 1)
        for positions_OI, a_RI, b_OR in zip(positions_EOI, a_ERI, b_EOR, strict=True):
            flat.index_add_(0, positions_OI.flatten(), (b_OR @ a_RI).flatten(), alpha=self._scale)
