"""Folders named like the hub's models and data sets. In the working folder, they are loaded in their place."""

import copy
import random
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers as hf

from tests.support.commands import write_rows
from tests.support.models import tiny_model
from tests.support.templates import tokenizer_for

STUDENT, TEACHER, ANSWERER = "Qwen/Qwen3-4B-Instruct-2507", "Qwen/Qwen3.6-35B-A3B", "Qwen/Qwen3.5-9B"
CHATS = "HuggingFaceH4/no_robots/train.jsonl"
END = "<|im_end|>"


def first_secret_words():
    """Those of the first two steps of `twenty_questions`."""
    package = Path(find_spec("tinker_cookbook").origin).parent
    words = (package / "recipes/multiplayer_rl/twenty_questions/common_english_nouns.txt").read_text().splitlines()
    random.Random(0).shuffle(words)
    return [word.strip() for word in words[:2]]


def save_models(folder):
    """Whole answers are tokens that the models favour. Otherwise they would earn no reward, and RL would be idle."""
    answers, grades = ["\\boxed{3}", *(f"Guess: {word}" for word in first_secret_words())], ["<score>1</score>"]
    labels = ["Final Answer: en "]
    (tokenizer := copy.deepcopy(tokenizer_for("qwen3"))).add_tokens([*answers, *grades, *labels])
    for name, architecture, favourites in [
        (STUDENT, "qwen3", answers),
        (TEACHER, "qwen3_5", grades + labels),
        (ANSWERER, "qwen3_moe", []),
    ]:
        ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "pad_token_id": None}
        model = tiny_model(architecture, vocab_size=len(tokenizer), max_position_embeddings=8192, **ids)
        favour(model, tokenizer.convert_tokens_to_ids([*favourites, END]))
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


@torch.no_grad()
def favour(model: hf.PreTrainedModel, tokens):
    """Make one feature large everywhere, and so a bias, through which `tokens` share most of the probability."""
    model.get_input_embeddings().weight[:, 0] = 20
    unembedding = model.get_output_embeddings().weight
    unembedding[:, 0] = 0
    unembedding[tokens] = 0
    unembedding[tokens, 0] = 1.2


def write_data(folder):
    sums = [(f"What is {n} + {n + 1}?", str(2 * n + 1)) for n in range(16)]
    chats = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in sums]
    turns = [{"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in sums]
    pairs = [{"chosen": f"Human: {q} Assistant: {a}", "rejected": f"Human: {q} Assistant: No."} for q, a in sums]
    kind = {"domain": "Chemistry", "details": {"level": "L3"}, "type": "mcq-2-choices", "answerKey": "A"}
    quiz = [{"question": q, "choices": {"label": ["A", "B"], "text": [a, "0"]}, **kind} for q, a in sums]
    files = {
        CHATS: chats,
        "HuggingFaceH4/no_robots/test.jsonl": chats[:4],
        "allenai/tulu-3-sft-mixture/train.jsonl": chats,
        "open-thoughts/OpenThoughts3-1.2M/train.jsonl": turns,
        "zwhe99/DeepMath-103K/train.jsonl": [{"question": question} for question, _ in sums],
        "openai/gsm8k/train.jsonl": [{"question": f"What is {n + 3} - {n}?", "answer": "#### 3"} for n in range(16)],
        "Anthropic/hh-rlhf/train.jsonl": pairs,
        "Anthropic/hh-rlhf/test.jsonl": pairs * 64,  # The pipeline takes 1,024 of these.
        "hicai-zju/SciKnowEval/test.jsonl": quiz,
    }
    for name, rows in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(folder / name, rows)
    (folder / "openai/gsm8k/README.md").write_text(
        "---\nconfigs:\n- config_name: main\n  data_files: train.jsonl\n---\n"
    )
    (examples := folder / "tinker_cookbook/example_data").mkdir(parents=True)
    (examples / "multilingual.txt").write_text("".join(f"Tin is soft, part {n}.\n" for n in range(24)))
