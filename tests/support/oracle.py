"""The reference: stock transformers and PEFT, one unpadded sequence at a time, and each loss as published."""

import warnings

import numpy as np
import peft
import torch

CONFIGS = {
    "cross_entropy": {},
    "importance_sampling": {},
    "ppo": {"clip_low_threshold": 0.8, "clip_high_threshold": 1.2},
    "cispo": {"clip_low_threshold": 0.7, "clip_high_threshold": 1.4},
    "dro": {"beta": 0.05},
    "gspo": {"clip_low_threshold": 0.9, "clip_high_threshold": 1.1},
}


class Oracle:
    def __init__(self, model, weights, rank, alpha=32):
        """`weights` maps `SITE.lora_A` and `SITE.lora_B` to matrices, stacked where the site has experts."""
        sites = {name.rpartition(".")[0]: weight.dim() for name, weight in weights.items()}
        ranks = {site: own for site in sites if (own := weights[f"{site}.lora_B"].shape[-1]) != rank}
        config = peft.LoraConfig(
            r=rank,
            lora_alpha=alpha,
            rank_pattern=ranks,
            alpha_pattern={site: alpha * own / rank for site, own in ranks.items()},
            target_modules=[site for site, dim in sites.items() if dim == 2],
            target_parameters=[site for site, dim in sites.items() if dim == 3],
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About tied embeddings and GPT-2's transposed weights.
            self.model = peft.get_peft_model(model, config).eval()
        self.parameters = {}
        for name, module in model.named_modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                site = name.replace(".base_layer", "")
                site += f".{module.parameter_name}" if hasattr(module, "parameter_name") else ""
                self.parameters[f"{site}.lora_A"] = module.lora_A["default"].weight
                self.parameters[f"{site}.lora_B"] = module.lora_B["default"].weight
        assert self.parameters.keys() == weights.keys()
        self.shapes = {name: weight.shape for name, weight in weights.items()}
        for name, parameter in self.parameters.items():
            self._ours(name, parameter.data).copy_(weights[name])

    def _ours(self, name, tensor):
        """A view of one of PEFT's matrices in our shape. PEFT folds the experts into the rank."""
        shape = self.shapes[name]
        if len(shape) == 3 and name.endswith("lora_B"):
            return tensor.view(shape[1], shape[2], shape[0]).permute(2, 0, 1)
        return tensor.view(shape)

    def flat(self, attribute="data"):
        tensors = (self._ours(name, getattr(self.parameters[name], attribute)) for name in self.shapes)
        return torch.cat([tensor.flatten() for tensor in tensors])

    def set_gradient(self, gradient):
        for name, parameter in self.parameters.items():
            self._ours(name, parameter.grad).copy_(gradient[name])

    def distribution(self, tokens, temperature=1.0):
        logits = self.model(input_ids=torch.tensor(np.array([tokens])), use_cache=False).logits[0]
        return (logits / temperature).log_softmax(-1)

    def logprobs(self, tokens, targets, temperature=1.0):
        targets = torch.tensor(np.array(targets))
        rows = self.distribution(tokens, temperature)
        return rows.gather(1, targets.view(len(rows), -1)).view(targets.shape)

    def backward(self, examples, loss, config):
        """Add the gradient of the summed loss. Returns the loss and each example's logprobs."""
        total, all_logprobs = 0.0, []
        for example in examples:
            logprobs = self.logprobs(example.tokens, example.inputs["target_tokens"], config.get("temperature", 1))
            inputs = {name: torch.tensor(value) for name, value in example.inputs.items()}
            value = reference_loss(loss, logprobs, inputs, config)
            value.backward()
            total += value.item()
            all_logprobs.append(logprobs.detach().numpy())
        return total, all_logprobs


def reference_loss(loss, lp, inputs, config):
    if loss == "cross_entropy":
        return -(inputs["weights"] * lp).sum()
    q, advantages = inputs["logprobs"], inputs["advantages"]
    ratio = (lp - q).exp()
    bounds = config.get("clip_low_threshold"), config.get("clip_high_threshold")
    if loss == "gspo":
        rows = inputs["sequence_ratio_mask"] != 0 if "sequence_ratio_mask" in inputs else (q != 0) | (advantages != 0)
        ratio = ((lp - q)[rows].mean().detach() + lp - lp.detach()).exp()
    if loss == "importance_sampling":
        per_token = ratio * advantages
    elif loss == "cispo":
        per_token = ratio.clamp(*bounds).detach() * lp * advantages
    elif loss == "dro":
        per_token = lp * advantages - config["beta"] / 2 * (lp - q) ** 2
    else:
        per_token = torch.minimum(ratio * advantages, ratio.clamp(*bounds) * advantages)
    return -(per_token * inputs.get("mask", 1)).sum()


def relative_error(ours, theirs):
    assert theirs.norm() > 0
    return ((ours - theirs).norm() / theirs.norm()).item()
