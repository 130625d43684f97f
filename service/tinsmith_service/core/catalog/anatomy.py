"""A base model's layers, as its worker has published them in `Model.anatomy`."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tinsmith.errors import APIConnectionError, BadRequestError
from tinsmith.protocol.adapter_files import Site
from tinsmith.protocol.peft_names import renamed
from tinsmith_store.tables import Model

VERSION = 2


class Table(NamedTuple):
    """The embedding or the unembedding, of which PEFT may save a copy with an adapter."""

    shape: list[int]
    checksums: dict[str, int]
    """The CRC-32 of its values when rounded to bfloat16, and to float16."""


@dataclass(frozen=True)
class Naming:
    """How other programs name and arrange the model's layers. Stored states use the engine's names."""

    model_class: str = "AutoModelForCausalLM"
    """The checkpoint's own class in transformers."""
    in_own_class: dict[str, str] = field(default_factory=dict)
    """For the decoder and the unembedding, the engine's name and that class's."""
    in_text_class: dict[str, str] = field(default_factory=dict)
    """The same for the class that has the text model alone."""
    unknown: str = ""
    """Why the names in the checkpoint's own class are not known."""
    conv1d: bool = False
    interleaved: bool = False
    """Whether an expert's gate and up projections alternate in its first matrix."""
    swapped: bool = False
    """Whether PEFT takes an expert's inputs for its outputs."""

    @classmethod
    def of(cls, model: Model) -> "Naming":
        published: dict[str, Any] = model.anatomy or {}
        if "naming" in published:
            return cls(**published["naming"], conv1d=published["conv1d"])
        # Version 1 does not say whether the engine's text model was cut out of a multimodal checkpoint. The class
        # that it loaded is all there is to go by, and Gemma's multimodal checkpoints were always loaded whole.
        kind, unknown = published.get("model_type", ""), ""
        if "_text" in kind and not kind.startswith("gemma"):
            unknown = "no worker of this release has loaded it yet; serve it once, and its checkpoints can be exported"
        return cls(unknown=unknown, conv1d=published.get("conv1d", False), interleaved=kind == "gpt_oss")

    def require_known(self, base_model: str) -> None:
        if self.unknown:
            raise BadRequestError(f"the names that PEFT gives the layers of {base_model} are unknown: {self.unknown}")

    def own(self, name: str) -> str:
        return renamed(name, self.in_own_class)

    def text(self, name: str) -> str:
        return renamed(name, self.in_text_class)


@dataclass(frozen=True)
class Anatomy:
    base_model: str
    model_type: str
    sites: dict[str, Site]
    tables: dict[str, Table]
    tied: bool
    """Whether the unembedding is the input embedding's matrix."""
    naming: Naming

    @classmethod
    def of(cls, model: Model) -> "Anatomy":
        if not is_current(model):
            raise APIConnectionError(f"waiting for a worker of this release to load {model.name}")
        published: dict[str, Any] = model.anatomy or {}
        sites = {site["name"]: _site(**site) for site in published["sites"]}
        tables = {name: Table(**table) for name, table in published["tables"].items()}
        return cls(model.name, published["model_type"], sites, tables, published["tied"], Naming.of(model))


def is_current(model: Model) -> bool:
    """Whether a worker of this release published the model's anatomy."""
    return (model.anatomy or {}).get("version") == VERSION


def _site(experts: int, **fields: Any) -> Site:
    return Site(**fields, stack=(experts,) if experts else ())
