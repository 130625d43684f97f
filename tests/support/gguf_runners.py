"""The real llama.cpp and Ollama, each serving on a loopback port."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress

import numpy as np

from tests.support.deployment import wait_for
from tests.support.needs import lacking

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name):
    return shutil.which(name) or lacking(f"{name} is not on PATH; .ci/install-services installs it for make")


class _Server:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    def call(self, route, **body):
        data = json.dumps(body).encode() if body else None
        try:
            with _DIRECT.open(f"http://127.0.0.1:{self.port}/{route}", data, timeout=60) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise RuntimeError(error.read().decode()) from None

    @contextmanager
    def running(self, command, health, environment=None):
        def ready():
            if process.poll() is not None:
                log.seek(0)
                raise AssertionError(log.read().decode(errors="replace")[-3000:])
            with suppress(OSError, RuntimeError):
                return self.call(health)

        with (
            tempfile.TemporaryFile() as log,
            subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
        ):
            try:
                wait_for(ready)
                yield self
            finally:
                process.terminate()


class LlamaCpp(_Server):
    def tokenize(self, text, add_special=False):
        return self.call("tokenize", content=text, add_special=add_special, parse_special=True)["tokens"]

    def prompt_text(self, messages, **more):
        return self.call("apply-template", messages=messages, **more)["prompt"]

    def prompt(self, messages, **more):
        """The tokens that a chat request gives the model."""
        return self.tokenize(self.prompt_text(messages, **more), add_special=True)

    def next_logprobs(self, tokens, size):
        request = {"prompt": list(map(int, tokens)), "n_predict": 1, "n_probs": size, "cache_prompt": False}
        # A token that is half of a character would come without its logprobs.
        [step] = self.call("completion", **request, grammar='root ::= "a"')["completion_probabilities"]
        return np.array([each["logprob"] for each in sorted(step["top_logprobs"], key=lambda each: each["id"])])

    def stops_at(self, token):
        answer = self.call("completion", prompt="a", n_predict=2, temperature=0, logit_bias=[[token, 1000]])
        return answer["stop_type"] == "eos"


def llama_server(file, *options):
    """With a float32 cache, so that it agrees with transformers closely."""
    server = LlamaCpp()
    command = [program("llama-server"), "--model", file, "--host", "127.0.0.1", "--port", server.port, "--offline"]
    command += ["--threads", 1, "--parallel", 1, "--ctx-size", 1024, "--no-warmup", "--fit", "off", "--cache-ram", 0]
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", *options]
    return server.running(list(map(str, command)), "health")


class Ollama(_Server):
    def __init__(self, home):
        super().__init__()
        own = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{self.port}", "OLLAMA_NO_CLOUD": "1"}
        self.environment = own | {"PATH": os.environ["PATH"]}

    def create(self, name, modelfile):
        # A FROM that is no file would be looked up in Ollama's registry.
        [source] = [line[5:].strip('"') for line in modelfile.read_text().splitlines() if line.startswith("FROM ")]
        assert (modelfile.parent / source).is_file()
        command = [program("ollama"), "create", name, "--file", modelfile]
        made = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        assert made.returncode == 0, made.stderr

    def chat(self, name, messages, max_tokens=32, **more):
        return self._ask("api/chat", name, max_tokens, messages=messages, **more)

    def top_logprobs(self, name, text, count):
        request = {"prompt": text, "raw": True, "logprobs": True, "top_logprobs": count}
        answer = self._ask("api/generate", name, 1, **request, format="json")  # For a whole character, as above.
        return [each["logprob"] for each in answer["logprobs"][0]["top_logprobs"]]

    def prompt_text(self, name, messages, **more):
        return self.chat(name, messages, _debug_render_only=True, **more)["_debug_info"]["rendered_template"]

    def _ask(self, route, name, max_tokens, **body):
        options = {"temperature": 0, "num_predict": max_tokens, "num_thread": 1, "num_ctx": 4096}
        return self.call(route, model=name, stream=False, options=options, **body)


def ollama_server(home):
    server = Ollama(home)
    return server.running([program("ollama"), "serve"], "api/version", server.environment)
