"""What a recipe needs to know of a base model or a checkpoint."""

import tinsmith

from ...chat import Renderer
from ...models import context_length, open_sampler
from .config import Config


def about_model(config: Config, service: tinsmith.ServiceClient, room: int = 0) -> tuple[str, Renderer, int]:
    """The base model and renderer of `config.model`, and the longest row that leaves `room` tokens of context free."""
    start = open_sampler(service, config.model)
    context = context_length(service, base_model := start.get_base_model())
    if room >= context:
        raise tinsmith.BadRequestError(f"max_tokens is {room}, which leaves no room in a context of {context}")
    # The context is that of samples. The service may train on longer rows, and refuses those that it cannot.
    limit = min(config.max_length or context, context - room) if room else config.max_length or context
    return base_model, config.renderer(start.get_tokenizer()), limit


def open_alike(
    service: tinsmith.ServiceClient, role: str, model: str, base_model: str, renderer: Renderer
) -> tinsmith.SamplingClient:
    """A sampler on a model that is to read the tokens of a policy with this `base_model` and `renderer`."""
    sampler = open_sampler(service, model)
    other = sampler.get_base_model()
    if other != base_model and sampler.get_tokenizer().get_vocab() != renderer.tokenizer.get_vocab():
        raise tinsmith.BadRequestError(f"the {role} is of {other}, whose tokens differ from the policy's")
    return sampler
