"""What `--quantize` saves and costs: the bytes that a base model holds, and its held-out loss after SFT on GSM8K.

python -m benchmarks.quantization gsm8k_train.jsonl

Every run has the same seed and batches. It exits with 1 if a quantized run ends over 0.1 nats above the plain one.
"""

import gc
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

from tinsmith_worker.engine import AdamSettings, Datum, Engine, EngineConfig, LoraSpec, Run, TrainJob
from tinsmith_worker.engine.model.loading import outline_model

MOST_NATS = 0.1


def live_tensor_bytes() -> int:
    """The storage of every tensor in this process, so that a forgotten copy counts too."""
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
    storages = (each.untyped_storage() for each in tensors if not each.is_meta)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def load_and_weigh(model: str, config: EngineConfig) -> tuple[Engine, float]:
    """An engine, and all that it holds as a share of the model's bytes in bfloat16."""
    before, engine = live_tensor_bytes(), Engine.load(model, config)
    return engine, (live_tensor_bytes() - before) / (2 * outline_model(model).num_parameters())


def as_datum(tokenizer: Any, row: dict[str, str]) -> Datum:
    chat = [{"role": "user", "content": row["question"]}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    tokens = np.array([*prompt, *tokenizer.encode(row["answer"], add_special_tokens=False), tokenizer.eos_token_id])
    weights = (np.arange(1, len(tokens)) >= len(prompt)).astype(np.float32)
    return Datum(tokens[:-1], {"target_tokens": tokens[1:], "weights": weights})


def loss_of(engine: Engine, run: Run, datums: Sequence[Datum], backward: bool) -> float:
    """Nats for each token of the answers."""
    engine.submit(job := TrainJob(run, datums, "cross_entropy", backward=backward, all_logprobs=False))
    engine.drain()
    weights = np.concatenate([datum.inputs["weights"] for datum in datums])
    return float(-np.concatenate(job.future.result().logprobs) @ weights / weights.sum())


def measure(model: str, config: EngineConfig, held_out: list[Any], batches: list[list[Any]]) -> dict[str, float]:
    engine, share = load_and_weigh(model, config)
    run, tests = Run(engine.new_state(LoraSpec(16), 0)), [as_datum(engine.tokenizer, row) for row in held_out]
    before, started = loss_of(engine, run, tests, backward=False), time.perf_counter()
    for step, rows in enumerate(batches):
        loss_of(engine, run, [as_datum(engine.tokenizer, row) for row in rows], backward=True)
        run.state, _ = engine.optim_step(run.state, AdamSettings(5e-4 * (1 - step / len(batches))))
    seconds = time.perf_counter() - started
    after = loss_of(engine, run, tests, backward=False) if batches else before
    return {"share_of_bfloat16": share, "loss_before": before, "loss_after": after, "training_seconds": seconds}


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", show_default=True)
@click.option("--quantize", type=click.Choice(["int8", "int4"]), multiple=True, default=["int4"], show_default=True)
@click.option("--steps", type=click.IntRange(0), default=16, show_default=True)
@click.option("--batch", type=click.IntRange(1), default=4, show_default=True)
@click.option("--held-out", type=click.IntRange(1), default=24, show_default=True)
def main(data: Path, model: str, quantize: tuple[str, ...], steps: int, batch: int, held_out: int) -> None:
    rows = [json.loads(line) for line in data.read_text(encoding="utf-8").splitlines()]
    if len(rows) < (needed := held_out + steps * batch):
        raise click.UsageError(f"{data} has {len(rows)} rows, and {needed} are needed")
    batches, losses = [rows[start : start + batch] for start in range(held_out, needed, batch)], []
    for kind in (None, *quantize):
        found = measure(model, EngineConfig(samples=False, quantize=kind), rows[:held_out], batches)
        losses.append(found["loss_after"])
        found["gap"] = losses[-1] - losses[0]
        click.echo(json.dumps({"quantize": kind} | {name: round(value, 4) for name, value in found.items()}))
    click.get_current_context().exit(int(not all(loss - losses[0] <= MOST_NATS for loss in losses)))


if __name__ == "__main__":
    main()
