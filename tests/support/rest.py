"""The REST routes of a test's service."""

import httpx

from tests.support import services


def rest_client(service, key=None, replica=0):
    """Use it in a `with` block. An empty key sends none."""
    key = service.key if key is None else key
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.Client(base_url=f"{service.http_urls[replica]}/v1", headers=headers, timeout=90, trust_env=False)


def ok(response, status=200):
    assert response.status_code == status, response.text
    return response.json()


def refusal(response, status=400):
    return ok(response, status)["error"]["message"]


def converted(datum):
    inputs = {name: values.tolist() for name, values in datum.loss_fn_inputs.items()}
    return {"model_input": datum.model_input.to_ints(), "loss_fn_inputs": inputs}


def sft_datum(sequence):
    return converted(services.sft_datum(sequence))


def batch(seed):
    return {"loss_fn": "cross_entropy", "data": [converted(datum) for datum in services.batch(seed)]}
