"""Stock PEFT and transformers at the far end of an export or an import."""

import io
import json
import re
import warnings
from pathlib import Path

import numpy as np
import peft
import torch
from safetensors.torch import load_file
from sqlalchemy import select
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.support.engines import decode_state, encode_state, run, sft_job
from tests.support.oracle import relative_error
from tests.support.services import PROBE
from tinsmith._merge import merge_adapter
from tinsmith.protocol.wire import CheckpointPath
from tinsmith_service.core.catalog.anatomy import Anatomy
from tinsmith_service.core.exchange.from_peft import PeftAdapter, largest_upload
from tinsmith_service.core.exchange.peft_config import parse_config
from tinsmith_service.core.exchange.to_peft import CONFIG, WEIGHTS, adapter_config, adapter_weights
from tinsmith_store.tables import Checkpoint, Model
from tinsmith_worker.base_model import describe_anatomy
from tinsmith_worker.engine import Engine, EngineConfig, Run


class Converter:
    """An engine and the service's converters for the model in a folder, without a service between them."""

    def __init__(self, base):
        self.base = Path(base)
        self.engine = Engine.load(str(base), EngineConfig(device="cpu", dtype="float32", kv_cache_tokens=1024))
        published = describe_anatomy(self.engine, (self.base / "config.json").read_text())
        self.anatomy = Anatomy.of(Model(name="tiny", anatomy=json.loads(json.dumps(published))))

    def logprobs(self, lora_run):
        return run(self.engine, sft_job(lora_run, [PROBE], backward=False)).logprobs[0]

    def export(self, lora_run, folder, tinker=False):
        state, naming = io.BytesIO(encode_state(lora_run.state, {})), self.anatomy.naming
        folder.mkdir()
        (folder / CONFIG).write_bytes(adapter_config(state, str(self.base), naming, tinker=tinker))
        (folder / WEIGHTS).write_bytes(b"".join(adapter_weights(state, naming, tinker)))
        return folder

    def merge(self, adapter, folder, base=None, dtype="float32", template="", end_tokens=()):
        config = json.loads((adapter / CONFIG).read_text()) | {"base_model_name_or_path": str(base or self.base)}
        merge_adapter(config, adapter / WEIGHTS, folder, dtype, template, end_tokens)
        return folder

    def imported(self, folder):
        config = parse_config((folder / CONFIG).read_text())
        assert (folder / WEIGHTS).stat().st_size <= largest_upload(config, self.anatomy)
        with (folder / WEIGHTS).open("rb") as file:
            adapter = PeftAdapter(config, file, self.anatomy)
            state = b"".join(adapter.stream(seed=0))
        assert len(state) == adapter.size_bytes
        return Run(decode_state(state, self.engine.model.sites, self.engine.model.device)[0], "")


def stock_logprobs(model, tokens=PROBE):
    ids = torch.tensor(np.array([tokens]))
    with torch.no_grad():
        rows = model.eval()(input_ids=ids[:, :-1], use_cache=False).logits[0].float().log_softmax(-1)
    return rows.gather(1, ids[0, 1:, None])[:, 0].numpy()


def load(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")


def load_classifier(folder):
    return AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1, attn_implementation="eager")


def with_adapter(model, folder):
    """PEFT only warns of weights that an adapter lacks."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", ".*missing adapter keys")
        return peft.PeftModel.from_pretrained(model, folder)


def save_peft_adapter(model, folder, **options):
    """A random adapter that PEFT made and saved. Returns the adapted model."""
    torch.manual_seed(1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About tied embeddings and GPT-2's transposed weights.
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "task_type": "CAUSAL_LM"} | options)
        adapted = peft.get_peft_model(model, config)
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=0.05)
        adapted.save_pretrained(folder)
    return adapted


def gap(first, second):
    return float(np.abs(np.subtract(first, second)).max())


def stored_tensors(service, path, group):
    """One group of a training checkpoint, such as `gradient`."""
    where = CheckpointPath.parse(path)
    with service.store.db.read() as session:
        blob = session.scalar(select(Checkpoint.blob).filter_by(run_id=where.run_id, name=where.name))
    tensors = load_file(service.home / "blobs" / blob)
    return {name.removeprefix(f"{group}/"): value for name, value in tensors.items() if name.startswith(f"{group}/")}


def gradient_error(ours, adapted):
    """Relative, between our tensors and the gradient in a PEFT model."""
    theirs = {
        re.sub(r"^base_model\.model\.|(?<=lora_.)\.default\.weight$|\.modules_to_save\.default", "", name): each.grad
        for name, each in adapted.named_parameters()
        if each.grad is not None
    }
    assert theirs.keys() == ours.keys()
    return relative_error(*(torch.cat([side[name].flatten() for name in theirs]) for side in (ours, theirs)))
