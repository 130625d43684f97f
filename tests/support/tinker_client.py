"""The real Tinker SDK against a test's service. It always gets a URL, since its default is an outside host."""

from contextlib import contextmanager

import httpx
import tinker

from tests.support import services
from tests.support.services import PROBE

ADAM = tinker.AdamParams(learning_rate=services.ADAM.learning_rate, eps=services.ADAM.eps)


def tinker_client(service, key=None, **options):
    """Use it in a `with` block, which finishes its session."""
    return tinker.ServiceClient(base_url=service.http_url, api_key=key or service.key, **options)


def tinker_rest(service, key=None):
    return tinker.RestClient(base_url=service.http_url, api_key=key or service.key)


def tinker_environment(service, key=None):
    """For the CLI and the cookbook."""
    return {"TINKER_BASE_URL": service.http_url, "TINKER_API_KEY": key or service.key, "TINKER_TELEMETRY": "0"}


@contextmanager
def tinker_wire(service, key=None, url=None):
    """For what the SDK sends only by accident, such as a repeat."""
    base_url, headers = f"{url or service.http_url}/api/v1", {"X-API-Key": key or service.key}
    with httpx.Client(base_url=base_url, headers=headers, timeout=60, trust_env=False, verify=False) as http:
        yield http


def text(sequence):
    return tinker.ModelInput.from_ints([int(token) for token in sequence])


def converted(datum):
    inputs = {name: values.to_numpy() for name, values in datum.loss_fn_inputs.items()}
    return tinker.Datum(text(datum.model_input.to_ints()), inputs)


def sft_datum(sequence):
    return converted(services.sft_datum(sequence))


def batch(seed):
    return [converted(datum) for datum in services.batch(seed)]


def train(trainer, seeds):
    for seed in seeds:
        trainer.forward_backward(batch(seed), "cross_entropy").result()
        trainer.optim_step(ADAM).result()
    return trainer


def probe(trainer):
    return trainer.forward([sft_datum(PROBE)], "cross_entropy").result().loss_fn_outputs[0]["logprobs"].tolist()


def probe_sampler(sampler):
    return sampler.compute_logprobs(text(PROBE)).result()[1:]
