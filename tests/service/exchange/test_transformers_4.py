"""Many servers still have transformers 4.57. A base model that it reads must merge into a model that it reads too."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.adapters import Converter, gap
from tests.support.engines import random_run
from tests.support.models import COMMON, DECODER, EOS, MIXED, byte_tokenizer
from tests.support.needs import apart
from tests.support.services import PROBE

pytestmark = pytest.mark.slow

ROPE = DECODER | {"rope_theta": 500.0}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
BASES = {
    "LlamaForCausalLM": ROPE | {"tie_word_embeddings": True, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "Qwen3MoeForCausalLM": ROPE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "Gemma3ForConditionalGeneration": {"text_config": ROPE | MIXED, "vision_config": TOWER, "mm_tokens_per_image": 4},
    # GPT-2 is published without its head.
    "GPT2Model": COMMON | {"n_embd": 32, "n_layer": 2, "n_head": 4},
}

SAVE = """
for name, settings in given["bases"].items():
    model_class = getattr(transformers, name)
    model_class(model_class.config_class(**settings)).save_pretrained(name)
    transformers.PreTrainedTokenizerFast(tokenizer_file="tokenizer.json", eos_token="<|end|>").save_pretrained(name)
print(json.dumps(transformers.__version__))
"""
READ = """
found, ids = {}, torch.tensor([given["tokens"]])
for name, folder in given["folders"].items():
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    rows = model(input_ids=ids[:, :-1]).logits[0].log_softmax(-1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "Tin"}])
    found[name] = rows.gather(1, ids[0, 1:, None])[:, 0].tolist(), chat, model.generation_config.eos_token_id
print(json.dumps(found))
"""


@pytest.fixture
def in_transformers_4(tmp_path):
    """Runs a script there, and gives what it prints."""
    environment = apart("transformers-4") | {"HF_HUB_OFFLINE": "1"}

    def run(script, **given):
        start = "import json, sys, torch, transformers; given = json.loads(sys.argv[1]); torch.manual_seed(0)"
        command = [sys.executable, "-c", start + script, json.dumps(given)]
        return json.loads(subprocess.check_output(command, cwd=tmp_path, env=environment))

    return run


def test_merged_models_load_there(in_transformers_4, tmp_path):
    (tokenizer := byte_tokenizer()).backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert in_transformers_4(SAVE, bases=BASES).startswith("4.57")
    ours, folders = {}, {}
    for name in BASES:
        converter = Converter(tmp_path / name)
        lora_run = random_run(converter.engine, train_unembed=True)
        adapter = converter.export(lora_run, tmp_path / f"{name}-adapter")
        ours[name], folders[name] = converter.logprobs(lora_run), f"{adapter}-merged"
        converter.merge(adapter, Path(folders[name]), template="{{ messages[0].content }}<|end|>", end_tokens=[7])
    found = in_transformers_4(READ, folders=folders, tokens=PROBE.tolist())
    for name in BASES:
        logprobs, chat, end_tokens = found[name]
        assert gap(logprobs, ours[name]) < 1e-4, name
        assert chat == [*tokenizer.encode("Tin"), EOS]
        assert end_tokens[-1] == 7
