"""Answers as vLLM 0.32 does, on the routes that a worker uses, and computes with transformers and PEFT.

It runs in a test's process, or in place of the command: `python vllm_stand_in.py serve MODEL --uds=PATH`.
"""

import argparse
import asyncio
import copy
import json
import math
import os
import threading
import warnings
from pathlib import Path

import torch
import transformers as hf
from aiohttp import web
from peft import PeftModel

NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
NEUTRAL |= {"frequency_penalty": 0.0, "presence_penalty": 0.0}
BLOCK = 16
ERRORS = {400: web.HTTPBadRequest, 404: web.HTTPNotFound, 500: web.HTTPInternalServerError}


def refusal(code, message):
    return ERRORS[code](text=json.dumps({"error": {"message": message, "code": code}}), content_type="application/json")


class StandIn:
    def __init__(self, folder, name=None, key=None):
        self.root, self.name, self.key = str(folder), name or str(folder), key
        config = hf.AutoConfig.from_pretrained(folder)
        self.model = getattr(hf, config.architectures[0]).from_pretrained(folder, dtype=torch.float32).eval()
        self.context = config.get_text_config().max_position_embeddings
        self.processed, self.max_rank, self.max_logprobs = True, 64, 256
        self.defaults = {}
        """As from a model's generation config."""
        self.skips, self.refuses = ["lm_head"], None
        """Parts of the names of layers, whose adapters it drops without a word, or does not load."""
        self.frozen = None
        """A route that needs the engine, and so never answers. The others still do."""
        self.on_token = lambda request, offset: None
        self.adapters, self.requests, self.running, self.drawn, self._blocks = {}, [], 0, 0, set()
        self.port, self._loop = 0, None

    def app(self):
        @web.middleware
        async def guard(request, handler):
            if (
                self.key
                and request.path.startswith("/v1")
                and request.headers.get("Authorization") != f"Bearer {self.key}"
            ):
                return web.json_response({"error": "Unauthorized"}, status=401)
            if request.path == self.frozen:
                await asyncio.Future()
            return await handler(request)

        app = web.Application(middlewares=[guard])
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/load_lora_adapter", self._load)
        app.router.add_post("/v1/unload_lora_adapter", self._unload)
        app.router.add_post("/v1/completions", self._complete)
        return app

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        """Starts on a thread, without adapters, and on the port that it had before."""
        self._loop, self.adapters, self._blocks = asyncio.new_event_loop(), {}, set()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._runner = web.AppRunner(self.app(), handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        self._run(self._runner.setup())
        self._run(web.TCPSite(self._runner, "127.0.0.1", self.port).start())
        self.port = self._runner.addresses[0][1]
        return self

    def __exit__(self, *_):
        if self._loop:
            self._run(self._runner.cleanup())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop = None

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _health(self, _):
        return web.Response()

    async def _metrics(self, _):
        numbers = {"num_requests_running": self.running, "generation_tokens_total": self.drawn}
        return web.Response(text="".join(f'vllm:{name}{{engine="0"}} {value}\n' for name, value in numbers.items()))

    async def _models(self, _):
        cards = [{"id": self.name, "root": self.root, "parent": None, "max_model_len": self.context}]
        for name, (path, _) in self.adapters.items():
            cards.append({"id": name, "root": path, "parent": self.name, "max_model_len": None})
        return web.json_response({"object": "list", "data": cards})

    async def _load(self, request):
        body = await request.json()
        name, path = body["lora_name"], body["lora_path"]
        if name in self.adapters:
            raise refusal(400, f"The lora adapter '{name}' has already been loaded.")
        if not Path(path).is_dir():
            raise refusal(404, f"Loading lora {name} failed: No adapter found for {path}")
        config = json.loads(Path(path, "adapter_config.json").read_text())
        if config["r"] > self.max_rank:
            raise refusal(500, f"LoRA rank {config['r']} is greater than max_lora_rank {self.max_rank}.")
        if config.get("modules_to_save"):
            raise refusal(500, "Cannot load full module 'score'")
        if config.get("target_parameters") and not body.get("is_3d_lora_weight"):
            raise refusal(500, "LoRA adapter contains fused 3D MoE weights, but the model uses a 2D MoE LoRA wrapper.")
        if unknown := [each for each in config["target_modules"] if self.refuses and self.refuses in each]:
            raise refusal(500, f"While loading {path}, expected target modules in {{...}} but received {unknown}.")
        with warnings.catch_warnings(action="ignore"):
            model = PeftModel.from_pretrained(copy.deepcopy(self.model), path)
        for parameter_name, parameter in model.named_parameters():
            if any(part in parameter_name for part in self.skips) and "lora_B" in parameter_name:
                parameter.data.zero_()
        self.adapters[name] = path, model.get_base_model()
        return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")

    async def _unload(self, request):
        if not self.adapters.pop(name := (await request.json())["lora_name"], None):
            raise refusal(404, f"The lora adapter '{name}' cannot be found.")
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")

    async def _complete(self, request):
        self.requests.append(body := await request.json())
        body = NEUTRAL | self.defaults | {name: value for name, value in body.items() if value is not None}
        self._validate(body)
        # On a CPU, a request for the base model gets the adapter in the last slot.
        models = [self.model, *(model for _, model in self.adapters.values())]
        model = models[-1] if body["model"] == self.name else self.adapters[body["model"]][1]
        await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
        self.running += 1
        try:
            cached = 0 if body.get("echo") else self._cache(body)
            for rows, reason in self._echo(model, body) if body.get("echo") else self._draw(model, body):
                found = dict(zip(("tokens", "token_logprobs", "top_logprobs"), zip(*rows, strict=True), strict=True))
                await _send(response, {"choices": [{"index": 0, "logprobs": found, "finish_reason": reason}]})
                await asyncio.sleep(0)
            await _send(response, {"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": cached}}})
        except RuntimeError as error:
            await _send(response, {"error": {"message": str(error), "code": 500}})
        finally:
            self.running -= 1
        await response.write(b"data: [DONE]\n\n")
        return response

    def _validate(self, body):
        if body["model"] != self.name and body["model"] not in self.adapters:
            raise refusal(404, f"The model `{body['model']}` does not exist.")
        if len(body["prompt"]) + max(body["max_tokens"], 1) > self.context:
            raise refusal(400, f"This model's maximum context length is {self.context} tokens.")
        if body["logprobs"] > self.max_logprobs:
            asked = f"Requested sample logprobs of {body['logprobs']}"
            raise refusal(400, f"{asked}, which is greater than max allowed: {self.max_logprobs}")
        if not all(0 <= token < self.model.config.get_text_config().vocab_size for token in body["stop_token_ids"]):
            raise refusal(400, "token_id(s) in stop_token_ids contain out-of-vocab token ids.")
        if body["temperature"] > 2 or not -(2**63) <= body["seed"] < 2**63:
            raise refusal(400, "temperature or seed is out of range")

    def _cache(self, body):
        prompt, own = body["prompt"], (body["model"], body.get("cache_salt"))
        blocks = {(*own, *prompt[:end]) for end in range(BLOCK, len(prompt), BLOCK)}
        found = len(blocks & self._blocks)
        self._blocks |= blocks
        return BLOCK * found

    def _echo(self, model, body):
        if "lm_head" not in self.skips and self.refuses != "lm_head":
            raise RuntimeError("The real one dies here, or gives a prompt's rows the wrong adapters on lm_head.")
        first, *rest = prompt = body["prompt"]
        logprobs = _forward(model, prompt).logits[0, :-1].log_softmax(-1)
        rows = [_row(token, own, body) for token, own in zip(rest, logprobs, strict=True)]
        yield [(f"token_id:{first}", None, None), *rows], "length"

    def _draw(self, model, body):
        random, drawn, cache = torch.Generator().manual_seed(body["seed"]), [], None
        stops = {*body.get("stop_token_ids", ()), *self.defaults.get("stop_token_ids", ())}
        stops |= set() if body.get("ignore_eos") else {self.model.generation_config.eos_token_id}
        limit, reason = min(body["max_tokens"], self.defaults.get("max_tokens", math.inf)), None
        while not reason:
            self.on_token(body, len(drawn))
            output = _forward(model, drawn[-1:] or body["prompt"], cache)
            logits, cache = output.logits[0, -1], output.past_key_values
            shaped = _shape(logits.clone(), body, drawn).log_softmax(-1)
            noise = torch.empty_like(shaped).exponential_(generator=random).log() if body["temperature"] else 0
            drawn.append(token := int((shaped - noise).argmax()))
            self.drawn += 1
            reason = "stop" if token in stops else "length" if len(drawn) == limit else None
            yield [_row(token, shaped if self.processed else logits.log_softmax(-1), body)], reason


@torch.no_grad()
def _forward(model, tokens, cache=None):
    return model(torch.tensor([tokens]), cache=cache, use_cache=True)


def _shape(logits, body, drawn):
    """In vLLM's order, which has min-p first. A greedy token gets neither a temperature nor truncation."""
    for token, bias in body.get("logit_bias", {}).items():
        logits[int(token)] += bias
    seen, penalty = list({*body["prompt"], *drawn}), body["repetition_penalty"]
    logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    counts = torch.bincount(torch.tensor(drawn, dtype=torch.int64), minlength=len(logits))
    logits -= body["frequency_penalty"] * counts + body["presence_penalty"] * (counts > 0)
    if not body["temperature"]:
        return logits
    logits = logits[None] / max(body["temperature"], 0.01)
    if body["min_p"]:
        logits = hf.MinPLogitsWarper(body["min_p"])(None, logits)
    if body["top_k"]:
        logits = hf.TopKLogitsWarper(body["top_k"])(None, logits)
    if body["top_p"] < 1:
        logits = hf.TopPLogitsWarper(body["top_p"])(None, logits)
    return logits[0]


def _row(token, logprobs, body):
    shown = body.get("logprob_token_ids") or logprobs.topk(body["logprobs"]).indices.tolist()
    numbers = {each: float(logprobs[each]) for each in (token, *shown)}
    top = {f"token_id:{each}": None if math.isnan(own) else max(own, -9999.0) for each, own in numbers.items()}
    return f"token_id:{token}", top[f"token_id:{token}"], top


async def _send(response, event):
    await response.write(f"data: {json.dumps(event)}\n\n".encode())


def main():
    parser = argparse.ArgumentParser()
    for name in ("command", "model", "--uds", "--served-model-name", "--logprobs-mode"):
        parser.add_argument(name)
    parser.add_argument("--max-lora-rank", type=int, default=16)
    parser.add_argument("--max-logprobs", type=int, default=20)
    parser.add_argument("--lora-target-modules", nargs="+", default=["lm_head"])
    flags = parser.parse_known_args()[0]
    server = StandIn(flags.model, flags.served_model_name, os.environ.get("VLLM_API_KEY"))
    server.processed = flags.logprobs_mode == "processed_logprobs"
    server.skips = [] if "lm_head" in flags.lora_target_modules else ["lm_head"]
    server.max_rank, server.max_logprobs = flags.max_lora_rank, flags.max_logprobs
    web.run_app(server.app(), path=flags.uds, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)


if __name__ == "__main__":
    main()
