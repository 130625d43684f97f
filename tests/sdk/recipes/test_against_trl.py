"""Loss and gradient against TRL's trainers, which read and tokenize the same rows by themselves."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

import tinsmith
from tests.support.adapters import gradient_error, load, load_classifier, save_peft_adapter, stored_tensors
from tests.support.commands import write_rows
from tests.support.models import byte_tokenizer
from tinsmith.data import Rendered
from tinsmith.data.preparing import Row
from tinsmith.recipes import grpo
from tinsmith.recipes.parts.reference import Tempered
from tinsmith.recipes.parts.rows import Rows
from tinsmith.recipes.rl import Reply

TOLERANCE = 1e-4
PAIRS = [
    {"prompt": "Name a metal: ", "chosen": "tin", "rejected": "a tree, I think"},
    {"prompt": "Name a metal, please: ", "chosen": "zinc or lead", "rejected": "zebra"},
    {"prompt": "2+2=", "chosen": "4", "rejected": "22"},
    {"prompt": "Why? ", "chosen": "Because it is so.", "rejected": "Because."},
]
SETTINGS = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none"}


@pytest.fixture
def adapter(client, model, tmp_path):
    """A random adapter, as a PEFT model and as a checkpoint of ours."""

    def adapter(stock=None, r=4, **options):
        folder = tmp_path / f"adapter-{r}"
        adapted = save_peft_adapter(stock or load(model), folder, r=r, target_modules="all-linear", **options)
        return SimpleNamespace(model=adapted, path=client.create_rest_client().import_adapter(folder).result().path)

    return adapter


@pytest.fixture
def peer(tmp_path):
    def peer(kind, config, adapted, rows, size=None, arguments=None, **options):
        settings = config(str(tmp_path / "trl"), per_device_train_batch_size=size or len(rows), **SETTINGS, **options)
        data = Dataset.from_list(rows)
        return kind(adapted, args=settings, train_dataset=data, processing_class=byte_tokenizer(), **arguments or {})

    return peer


@pytest.fixture
def compare(train, service, tmp_path):
    """One step of the command on all rows. Adam's first moment is then a tenth of the gradient."""

    def compare(method, policy, theirs, rows, *flags):
        loss = theirs.compute_loss(policy.model.train(), theirs.data_collator(list(theirs.train_dataset)))
        loss.backward()
        flags = ["--steps=1", f"--batch-size={len(rows)}", "--eval-share=0", "--grad-clip-norm=0", *flags]
        outcome = train(method, *flags, data=write_rows(tmp_path / "rows.jsonl", rows), start=policy.path)
        assert outcome["metrics"]["loss"] == pytest.approx(loss.item(), rel=TOLERANCE)
        moments = stored_tensors(service, outcome["path"], "exp_avg")
        assert gradient_error({name: 10 * value for name, value in moments.items()}, policy.model) < TOLERANCE
        return outcome["metrics"]

    return compare


def test_sft(adapter, peer, compare):
    policy, rows = adapter(), [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
    compare("sft", policy, peer(trl.SFTTrainer, trl.SFTConfig, policy.model, rows), rows)


def test_reward(adapter, peer, compare, model):
    policy, rows = adapter(load_classifier(model), task_type="SEQ_CLS"), [pair | {"margin": 0.3} for pair in PAIRS]
    theirs = peer(trl.RewardTrainer, trl.RewardConfig, policy.model, rows, center_rewards_coefficient=0.05)
    compare("reward", policy, theirs, PAIRS, "--margin=0.3", "--center-coeff=0.05")


@pytest.mark.parametrize(("method", "loss_type"), [("dpo", "sigmoid"), ("ipo", "ipo")])
def test_dpo_and_ipo_against_a_checkpoint(adapter, peer, compare, method, loss_type):
    policy, reference = adapter(), adapter(r=2)
    frozen = {"ref_model": reference.model.merge_and_unload()}
    theirs = peer(trl.DPOTrainer, trl.DPOConfig, policy.model, PAIRS, arguments=frozen, loss_type=[loss_type], beta=0.3)
    assert compare(method, policy, theirs, PAIRS, "--beta=0.3", f"--reference={reference.path}")["margin"] != 0


def test_kto(adapter, peer, compare):
    policy, reference, weights = adapter(r=2), adapter(), {"desirable_weight": 1.5, "undesirable_weight": 0.7}
    rows = [{"prompt": p["prompt"], "completion": p[k], "label": k == "chosen"} for p in PAIRS for k in list(p)[1:]]
    frozen = {"ref_model": reference.model.merge_and_unload()}
    theirs = peer(trl.KTOTrainer, trl.KTOConfig, policy.model, rows, arguments=frozen, **weights)
    # The KL estimate pairs each row with its neighbour, so our shuffle must end in the order of theirs.
    order = Rows(list(range(len(rows))), [], seed=0)
    for position, row in enumerate(theirs.train_dataset):
        rows[order.at(position)] = {name: row[name] for name in ("prompt", "label")} | {
            "completion": row["completion"].removesuffix("<|end|>")
        }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in weights.items()]
    assert compare("kto", policy, theirs, rows, *flags, f"--reference={reference.path}")["kl"] > 0.01


def test_orpo(adapter, peer, compare):
    policy = adapter()
    # TRL's ORPO puts a start token before each prompt, so both are given one.
    rows = [pair | {"prompt": "<|start|>" + pair["prompt"]} for pair in PAIRS]
    theirs = peer(ORPOTrainer, ORPOConfig, policy.model, rows, beta=0.5, remove_unused_columns=False)
    compare("orpo", policy, theirs, rows, "--beta=0.5", "--train-on-prompt")


GRPO_IN_TRL = {
    "grpo": {"loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
}


@pytest.mark.parametrize(
    ("variant", "kl_coeff", "cap"), [*product(GRPO_IN_TRL, (0, 0.3), [0]), ("grpo", 0.3, 1.5), ("cispo", 0, 1.5)]
)
def test_grpo(adapter, peer, client, service, model, variant, kl_coeff, cap):
    """TRL samples and scores. Its samples are then cut to unlike lengths and made stale, so that clipping acts.

    With a `cap`, the sampler's logprobs differ from those stale ones too, as vLLM's would. GSPO is then not compared,
    because TRL spreads a reply's mean weight over its tokens, where ours keep their own.
    """

    def reward(completion_ids, **_):
        return [float(ids[0] % 7) for ids in completion_ids]

    policy, prompts = adapter(), [{"prompt": pair["prompt"]} for pair in PAIRS[:2] for _ in range(4)]
    options = {"num_generations": 4, "max_completion_length": 8, "beta": kl_coeff, "temperature": 0.8}
    arguments = {"reward_funcs": reward}
    theirs = peer(
        trl.GRPOTrainer, trl.GRPOConfig, policy.model, prompts, 8, arguments, **options, **GRPO_IN_TRL[variant]
    )
    if kl_coeff:
        theirs.model.delete_adapter("ref")  # A copy of the policy. Without it, the reference is the base model.
    theirs.model.train()
    theirs.current_gradient_accumulation_steps = 1
    inputs, random = theirs._generate_and_score_completions(prompts), np.random.default_rng(0)
    inputs["completion_mask"] *= torch.arange(8) < torch.tensor(random.integers(2, 9, (8, 1)))
    inputs["num_items_in_batch"] = inputs["completion_mask"].sum()

    trainer = client.create_training_client_from_state(policy.path)
    sampler, replies = trainer.save_weights_and_get_sampling_client(), []
    stale = inputs["old_per_token_logps"] = torch.zeros(8, 8)
    sampled = inputs["sampling_per_token_logps"] = torch.zeros(8, 8) if cap else stale
    theirs.use_vllm, theirs.vllm_importance_sampling_clip_max = bool(cap), cap
    theirs.vllm_importance_sampling_mode = "token_truncate"
    for n, score in enumerate(reward(inputs["completion_ids"])):
        prompt, tokens = (inputs[f"{p}_ids"][n][inputs[f"{p}_mask"][n] > 0].tolist() for p in ("prompt", "completion"))
        fresh = sampler.compute_logprobs(prompt + tokens).result()[-len(tokens) :]
        stale[n, : len(tokens)] = torch.tensor(fresh + random.normal(0, 1.2, len(tokens)))
        if cap:
            sampled[n] = stale[n] + torch.tensor(random.normal(0, 0.5, 8))
        sample = tinsmith.SampledSequence(tokens, sampled[n, : len(tokens)].tolist(), "length", "")
        old = stale[n, : len(tokens)].numpy() if cap else None
        replies.append(Reply(Row(None, [Rendered.of_reply(prompt, [])]), sample, "", score, old_logprobs=old))
    frozen = Tempered(client.create_lora_training_client(model, 1), 0.8).logprobs([r.sequence for r in replies])
    (loss := theirs.compute_loss(policy.model, inputs)).backward()

    paths = {"model": model, "data": "", "out": ""}
    config = grpo.GrpoConfig(**paths, variant=variant, kl_coeff=kl_coeff, max_tokens=8, temperature=0.8)
    advantages = [each for group in (replies[:4], replies[4:]) for each in grpo.advantages(config, group)]
    data, options = grpo.batch(config, list(map(grpo.Item, replies, advantages, frozen)))
    options["importance_cap"] = cap
    ours = trainer.forward_backward(data, grpo.VARIANTS[variant].loss, options).result().metrics
    assert 0 < ours["clip_fraction:mean"] < 1
    assert (0 < ours.get("truncated_fraction:mean", 0) < 1) == bool(cap)
    assert ours["loss:sum"] == pytest.approx(loss.item(), rel=TOLERANCE)
    gradient = stored_tensors(service, trainer.save_state("s").result().path, "gradient")
    assert gradient_error(gradient, policy.model) < TOLERANCE
