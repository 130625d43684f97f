"""Samples as datums, and the distribution that they were drawn from by transformers' logits processors."""

import numpy as np
import torch
import transformers as hf

from tinsmith_worker.engine import Datum


def datum_of(*turns, advantage=1.0):
    """Each turn is a prompt, which extends the turn before, and its completion."""
    tokens = np.r_[turns[-1][0], turns[-1][1].tokens]
    logprobs, mask = np.zeros((2, len(tokens) - 1), np.float32)
    for prompt, completion in turns:
        rows = slice(len(prompt) - 1, len(prompt) - 1 + len(completion.tokens))
        logprobs[rows], mask[rows] = (completion.drawn or completion).logprobs, 1
    inputs = {"target_tokens": tokens[1:], "logprobs": logprobs, "mask": mask, "advantages": mask * advantage}
    if draws := [completion.drawn.draws for _, completion in turns if completion.drawn]:
        inputs["draws"] = np.concatenate(draws)
    return Datum(tokens[:-1], inputs)


def sampled_distribution(logits, prompt, drawn, options, allowed=None):
    """The logprobs of the token after `prompt` and `drawn`, with a gradient. `allowed` is a constraint's tokens."""
    # Given a token twice, the repetition processor would count its gradient twice.
    seen, vocab = torch.tensor([*prompt, *drawn]).unique()[None], len(logits)
    counts = torch.tensor(np.bincount(np.array(drawn, int), minlength=vocab))
    scores = logits[None] + torch.tensor([options.get("logit_bias", {}).get(token, 0.0) for token in range(vocab)])
    scores = hf.RepetitionPenaltyLogitsProcessor(float(options.get("repetition_penalty", 1)))(seen, scores)
    scores = scores - options.get("frequency_penalty", 0) * counts - options.get("presence_penalty", 0) * (counts > 0)
    if allowed is not None:
        scores = scores.masked_fill(~torch.isin(torch.arange(vocab), torch.tensor(allowed)), -torch.inf)
    warpers = [
        hf.TemperatureLogitsWarper(float(options.get("temperature", 1))),
        hf.TopKLogitsWarper(options.get("top_k", vocab)),
        *([hf.TopPLogitsWarper(options["top_p"])] if "top_p" in options else []),
        hf.MinPLogitsWarper(options.get("min_p", 0.0)),
    ]
    return hf.LogitsProcessorList(warpers)(seen, scores)[0].log_softmax(-1)
