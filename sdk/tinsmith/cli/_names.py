"""Parameters that take a run's name in place of its id."""

import click

from ..runs.names import has_named_path, resolve_path
from ._clients import rest


class _WithPaths(click.ParamType[str]):
    """Text in which `tinsmith://NAME/KIND/CHECKPOINT` becomes the path with the run's id."""

    name = "text"

    def __init__(self, exact: bool) -> None:
        self._exact = exact

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        text: str = click.STRING.convert(value, param, ctx)
        if (ctx and ctx.resilient_parsing) or not has_named_path(text):  # Other text needs no service.
            return text
        return resolve_path(rest(), text, self._exact)


CHECKPOINT = _WithPaths(exact=False)
ONLY_CHECKPOINT = _WithPaths(exact=True)
"""For a command that changes or deletes a checkpoint, and so must not choose between several."""

MODEL_SETTINGS = {
    *("model", "other_model", "against", "token_cost", "reference", "critic", "teacher", "role", "train_role"),
    *("reward", "evaluator", "judge", "probe_judge", "proposer"),
}
"""The settings that can hold a checkpoint's path. In others, such as a prompt, a path stays as it was written."""
