"""The real chat templates in TRL's package, each on a byte-level tokenizer that has its markers as tokens."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers as hf
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support.models import CONFIGS, DECODER

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
ORIGINALS = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))

SPECIAL = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|<(?:start|end)_of_\w+>|</?assistant>|</?s>"  # noqa: RUF001
    r"|\[/?(?:INST|THINK|TOOL_\w+|ARGS|SYSTEM_PROMPT|AVAILABLE_TOOLS)\]"
)
ORDINARY = re.compile(r"</?(?:think|tool_call|tool_response)>")
"""Added tokens that stay in decoded text, as Qwen's do."""

# By the start of a template's name: BOS, EOS, and the other end tokens in the published generation config.
NAMED = {
    "deepseek": ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
    "gemma": ("<bos>", "<eos>"),
    "glm": (None, "<|endoftext|>", "<|user|>", "<|observation|>"),
    "gptoss": ("<|startoftext|>", "<|return|>", "<|call|>"),
    "llama3": ("<|begin_of_text|>", "<|eot_id|>"),
    "olmo": (None, "<|endoftext|>"),
    "phi": (None, "<|endoftext|>"),
    "qwen2_5_base": (None, "<|endoftext|>"),
    "qwen": (None, "<|im_end|>"),
    "": ("<s>", "</s>"),
}


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def named_tokens(name):
    return next(tokens for start, tokens in NAMED.items() if name.startswith(start))


@cache
def tokenizer_for(name):
    """Shared, so do not change it. It merges line breaks and a space with a capital, as real ones do."""
    source, (bos, eos, *_) = source_of(name), named_tokens(name)
    merges = [("Ċ", "Ċ"), *(("Ġ", letter) for letter in "ATP")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    extra = ["<|constrain|>"] * (name == "gptoss")
    backend.add_special_tokens(sorted({*SPECIAL.findall(source), *filter(None, named_tokens(name)), *extra}))
    backend.add_tokens([AddedToken(each, normalized=False) for each in sorted(set(ORDINARY.findall(source)))])
    if bos:
        backend.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos, eos_token=eos, chat_template=source)


def save_model_for(name, architecture, folder, **changes):
    """A tiny random model with the template, and with the end tokens that its real model is published with."""
    tokenizer = tokenizer_for(name)
    ends = tokenizer.convert_tokens_to_ids(list(named_tokens(name)[1:]))
    ids = {"eos_token_id": ends, "bos_token_id": tokenizer.bos_token_id, "pad_token_id": None}
    config = CONFIGS[architecture]() if architecture in CONFIGS else hf.AutoConfig.for_model(architecture, **DECODER)
    config.update(ids | {"vocab_size": len(tokenizer)} | changes)
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def sampled(renderer, prompt, reply, tools=()):
    """The tokens with which a model of this template would write the reply."""
    [sequence] = renderer.replies([*prompt, reply], tools, "last")
    return list(sequence.tokens[len(renderer.prompt(prompt, tools)) :])
