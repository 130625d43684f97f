"""What PEFT calls an adapter's tensors. The service and workers write them, and the SDK reads them to merge."""

from collections.abc import Iterable, Mapping

PREFIX = "base_model.model."
HEAD = "score.weight"
"""The scalar head, under the name that transformers' sequence classifiers give it."""


def matrix_names(module: str) -> tuple[str, str]:
    return f"{PREFIX}{module}.lora_A.weight", f"{PREFIX}{module}.lora_B.weight"


def renamed(name: str, modules: Mapping[str, str]) -> str:
    """A layer's name in a class that keeps each of `modules` under another name."""
    old = max((each for each in modules if f"{name}.".startswith(f"{each}.")), key=len, default=None)
    return name if old is None else modules[old] + name.removeprefix(old)


def expert_wrappers(stacks: Iterable[str]) -> dict[str, str]:
    """The name under which PEFT stores the adapter of each stack of experts. Give them in the model's order.

    PEFT wraps the experts' module once for each of its adapted parameters, so the first has the innermost wrapper.
    """
    wrappers: dict[str, str] = {}
    outer: dict[str, str] = {}
    for stack in reversed(list(stacks)):
        module = stack.rpartition(".")[0]
        wrappers[stack] = outer[module] = f"{outer[module]}.base_layer" if module in outer else module
    return wrappers
