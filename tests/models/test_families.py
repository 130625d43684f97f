"""Every family through the service, with the SDK and a default run, against transformers and PEFT.

The reference sees only the checkpoint and what the service exports, and computes one sequence at a time.
"""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tinsmith
from tests.support.adapters import gap, stock_logprobs, with_adapter
from tests.support.engines import tokens
from tests.support.services import Service, batch, probe, probe_sampler

TOLERANCE = 1e-4
# With so large an eps, Adam subtracts the gradient itself, so two exports give it in PEFT's own layout.
SUBTRACT_GRADIENT = tinsmith.AdamParams(learning_rate=1e12, eps=1e12)

# The parts of the families in the table, by name, which is not how the engine finds them.
ROUTER = r"\.(gate|router|router\.proj|shared_expert_gate)\.weight$"
MLP = r"\.(mlp|shared_mlp|feed_forward|experts|shared_experts)\.|\.mixer\.(up|down|fc._latent)_proj\."
MIXER = r"\.(self_attn|linear_attn|mamba|conv|mixer)\."
TOWER = r"vision|visual|projector"


@pytest.fixture(scope="module")
def service(model, tmp_path_factory):
    with Service(model, tmp_path_factory.mktemp("home")) as service:
        yield service


@pytest.fixture(scope="module")
def trained(service, model, tmp_path_factory):
    """A default run after one step, so that B is not zero."""
    with service.client() as client:
        trainer = client.create_lora_training_client(model, seed=0)
        trainer.forward_backward(batch(0, size=6), "cross_entropy")
        trainer.optim_step(tinsmith.AdamParams(learning_rate=0.02, eps=1e-2))
        path = trainer.save_state("trained").result().path
        folder = client.create_rest_client().export_checkpoint(path, tmp_path_factory.mktemp("export")).result()
        yield SimpleNamespace(trainer=trainer, path=path, folder=folder, logprobs=probe(trainer))


@pytest.fixture
def base(family, model):
    """On a CPU, transformers cannot unpack every quantized checkpoint, so the table does that."""
    return load(family, model) if family.storage == "bfloat16" else family.model()


@pytest.fixture
def adapted(base, trained):
    return with_adapter(base, trained.folder)


def load(family, folder):
    model, report = family.stock.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def export(client, trainer, folder):
    return client.create_rest_client().export_checkpoint(trainer.save_state(folder.name).result().path, folder).result()


def tensors_in(folder):
    return load_file(folder / "adapter_model.safetensors")


def lora_parameters(adapted):
    return {name.replace(".default", ""): each for name, each in adapted.named_parameters() if ".lora_" in name}


def adapted_weights(adapted):
    """The names of the base model's weights that PEFT has put an adapter on."""
    return {
        f"{name.replace('.base_layer', '')}.{getattr(module, 'parameter_name', 'weight')}"
        for name, module in adapted.get_base_model().named_modules()
        if hasattr(module, "lora_A")
    }


def matrices(base):
    """The text model's matrices by part. Those that are in no part, such as Gemma's per-layer inputs, are left out."""
    parts = {"router": set(), "mlp": set(), "attn": set()}
    for name, weight in base.named_parameters():
        is_matrix = weight.dim() > 1 and not re.search(r"bias$|A_log$|conv1d\.|conv\.conv\.", name)
        part = next((p for p, words in zip(parts, (ROUTER, MLP, MIXER), strict=True) if re.search(words, name)), None)
        if is_matrix and part and not re.search(TOWER, name):
            parts[part].add(name)
    return parts


def distribution(model, sequence):
    return model(input_ids=torch.tensor(np.array([sequence])), use_cache=False).logits[0].log_softmax(-1)


def groups():
    """Two groups behind one system prompt, a turn that continues a reply, and a sequence on its own.

    One prompt is longer than a chunk of any recurrence, and one reply is shorter than a convolution.
    """
    system, random = tokens(7, seed=1), np.random.default_rng(0)
    prompts = [np.r_[system, tokens(length, seed=length)] for length in (2, 63)]
    replies = [(prompt, tokens(length, seed=10 + length)) for prompt in prompts for length in (2, 5, 11)]
    replies += [(np.r_[(*replies[1], tokens(4, seed=3))], tokens(6, seed=4)), (tokens(1, seed=5), tokens(9, seed=6))]
    for prompt, reply in replies:
        yield np.r_[prompt, reply], np.r_[np.zeros(len(prompt) - 1), random.normal(size=len(reply))].astype(np.float32)


def test_path(family, service):
    warnings = [line for line in service.log.read_text().splitlines() if "plain path" in line]
    assert ("plain" if warnings else "fast") == family.path, warnings


def test_logprobs_and_gradients(client, trained, adapted, tmp_path):
    trainer = client.create_training_client_from_state(trained.path)
    data = [tinsmith.Datum(s[:-1], {"target_tokens": s[1:], "weights": weights}) for s, weights in groups()]
    output = trainer.forward_backward(data, "cross_entropy").result()
    trainer.optim_step(SUBTRACT_GRADIENT).result()
    before, after = tensors_in(trained.folder), tensors_in(export(client, trainer, tmp_path / "after"))

    parameters = {name: each.requires_grad_() for name, each in lora_parameters(adapted).items()}
    for (sequence, weights), ours in zip(groups(), output.loss_fn_outputs, strict=True):
        logprobs = distribution(adapted, sequence[:-1])[range(len(weights)), sequence[1:]]
        assert gap(ours["logprobs"].tolist(), logprobs.detach().numpy()) < TOLERANCE
        (-logprobs @ torch.tensor(weights)).backward()
    # Tensor by tensor, or the large gradients would hide a wrong small one.
    floor = torch.stack([each.grad.norm() for each in parameters.values()]).median() / 10
    errors = {
        name: float((before[name] - after[name] - each.grad).norm() / each.grad.norm().clamp(min=floor))
        for name, each in parameters.items()
    }
    assert not {name: error for name, error in errors.items() if not error < TOLERANCE}


@torch.no_grad()
def test_samples(client, model, trained, adapted):
    """The adapter and the base model share passes, and the second turn continues a cached first."""
    samplers = trained.trainer.save_weights_and_get_sampling_client(), client.create_sampling_client(base_model=model)

    def sample(sampler, prompt, count, temperature):
        params = tinsmith.SamplingParams(max_tokens=9, temperature=temperature, seed=0, stop=[])
        return prompt, temperature, sampler.sample(prompt, count, params)

    def check(prompt, temperature, future):
        for sequence in future.result().sequences:
            rows = distribution(adapted, [*prompt, *sequence.tokens[:-1]])[len(prompt) - 1 :]
            assert gap(sequence.logprobs, rows[range(9), sequence.tokens].numpy()) < TOLERANCE
            assert temperature or gap(sequence.logprobs, rows.amax(-1).numpy()) < TOLERANCE
        return sequence.tokens

    prompt = tokens(70)
    group, greedy = sample(samplers[0], prompt, 3, 1), sample(samplers[0], tokens(2, seed=1), 1, 0)
    of_base = sample(samplers[1], prompt, 1, 1)
    check(*greedy)
    check(*sample(samplers[0], np.r_[prompt, check(*group), tokens(3, seed=2)], 2, 1))
    check(*sample(samplers[0], np.r_[prompt[:30], tokens(3, seed=3)], 1, 1))
    with adapted.disable_adapter():
        check(*of_base)
    assert gap(probe_sampler(samplers[0]), stock_logprobs(adapted)) < TOLERANCE


def test_peft_applies_and_merges_every_exported_tensor(trained, base):
    assert gap(stock_logprobs(base), trained.logprobs) > 0.1
    adapted = with_adapter(base, trained.folder)
    exported, applied = tensors_in(trained.folder), lora_parameters(adapted)
    assert exported.keys() == applied.keys()
    assert all(torch.equal(exported[name], applied[name]) for name in exported)
    assert gap(stock_logprobs(adapted), trained.logprobs) < TOLERANCE
    assert gap(stock_logprobs(adapted.merge_and_unload()), trained.logprobs) < TOLERANCE


def test_a_default_run_adapts_attention_mlps_and_experts_but_no_router(family, trained, base):
    parts, tied = matrices(base), base.get_output_embeddings().weight is base.get_input_embeddings().weight
    weights = adapted_weights(with_adapter(base, trained.folder))
    assert parts["attn"] and parts["mlp"]
    left_out = {".".join(name.split(".")[-3:-1]) for name in (parts["attn"] | parts["mlp"]) - weights}
    assert left_out == set(family.frozen)
    assert not weights & parts["router"]
    assert not [name for name in weights if re.search(TOWER, name)]
    assert any(name.endswith("lm_head.weight") for name in weights) != tied
    assert all(tensor.any() for tensor in tensors_in(trained.folder).values()), "a layer got no gradient"


@pytest.mark.parametrize(("part", "other"), [("attn", "mlp"), ("mlp", "attn")])
def test_a_run_may_train_one_part(client, model, base, tmp_path, part, other):
    parts = matrices(base)
    trainer = client.create_lora_training_client(model, **{f"train_{other}": False})
    weights = adapted_weights(with_adapter(base, export(client, trainer, tmp_path / "part")))
    assert weights & parts[part]
    assert not weights & parts[other]


def test_a_merged_model_loads_on_the_checkpoints_class(family, client, trained, base, tmp_path):
    merged = load(family, client.create_rest_client().export_checkpoint(trained.path, tmp_path, merge=True).result())
    assert gap(stock_logprobs(merged), trained.logprobs) < TOLERANCE
    tower = {name: weight for name, weight in base.named_parameters() if re.search(TOWER, name)}
    assert all(torch.equal(merged.get_parameter(name), weight) for name, weight in tower.items())


def test_an_adapter_that_peft_saved_is_imported(client, model, trained, adapted, tmp_path):
    adapted.save_pretrained(tmp_path)
    path = client.create_rest_client().import_adapter(tmp_path, base_model=model).result().path
    assert gap(probe_sampler(client.create_sampling_client(path)), trained.logprobs) < TOLERANCE
