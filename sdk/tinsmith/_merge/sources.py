"""Where a model's parameters lie in its checkpoint.

As transformers loads a checkpoint, it renames tensors, stacks experts and joins or splits projections. Not all of that
can be reversed by transformers, so this runs the loading steps themselves, on each value's position in place of it.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key


class Sources:
    def __init__(self, outline: Any, keys: Iterable[str]) -> None:
        self._outline, self._parameters = outline, outline.state_dict()
        steps = get_model_conversion_mapping(outline)
        self._renamings = [step for step in steps if isinstance(step, WeightRenaming)]
        self._converters = [step for step in steps if isinstance(step, WeightConverter)]
        self.groups: dict[str, list[str]] = defaultdict(list)
        """The checkpoint's keys that are converted together, under the first parameter that they become."""
        self._patterns: dict[str, str | None] = {}
        for key in sorted(keys, key=dot_natural_key):
            parameter, self._patterns[key] = self._rename(key)
            self.groups[parameter].append(key)

    def parameter_of(self, key: str) -> str:
        return self._rename(key)[0]

    def parameters_of(self, group: str) -> list[str]:
        if (converter := self._converter(group)) is None:
            return [group]
        first = converter.target_patterns[0]
        return [group.replace(first, target) for target in converter.target_patterns]

    def positions(self, group: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For each value of the group's parameters, its place in the group's tensors when they lie end to end."""
        sizes = [tensor.numel() for tensor in tensors.values()]
        places = torch.arange(sum(sizes), dtype=torch.int32 if sum(sizes) < 2**31 else torch.int64).split(sizes)
        numbered = {key: own.view(tensors[key].shape) for key, own in zip(tensors, places, strict=True)}
        found = self._converted(group, numbered)
        if any(own.is_floating_point() for own in found.values()):
            raise ValueError(f"transformers computes {group} from the checkpoint, and does not just rearrange it")
        return found

    def loaded(self, group: str, tensors: Mapping[str, Tensor], parameter: str) -> Tensor:
        """What transformers makes of the group's tensors for one of its parameters."""
        found = self._converted(group, tensors)
        return found[parameter if len(found) > 1 else group]

    def _converted(self, group: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if (converter := copy.deepcopy(self._converter(group))) is None:
            return {group: tensors[self.groups[group][0]]}
        for key, own in tensors.items():
            converter.add_tensor(group, key, self._patterns[key], own)
        converted = converter.convert(group, model=self._outline, config=self._outline.config)
        return {name: own[0] if isinstance(own, list) else own for name, own in converted.items()}

    def _converter(self, group: str) -> Any:
        pattern = self._patterns[self.groups[group][0]]
        return next((each for each in reversed(self._converters) if pattern in each.source_patterns), None)

    def _rename(self, key: str) -> tuple[str, str | None]:
        within = self._outline.base_model_prefix, self._parameters
        parameter, pattern = rename_source_key(key, self._renamings, self._converters, *within)
        return (key, None) if parameter not in self._parameters and key in self._parameters else (parameter, pattern)
