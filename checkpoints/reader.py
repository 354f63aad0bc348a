"""Reads a parent's tensors one at a time, under the names and in the layout that its model has in memory."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from ..base_errors import InputError, brief
from ..base_families import language_model_class
from ..base_private import name_some
from .loading import on_meta
from .source import Source


class Reader:
    """Applies Transformers' own renamings and conversions, such as stacking experts, without loading the model."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.model = on_meta(language_model_class(source.config), source.config)
        self.expected = self.model.state_dict()
        transforms = get_model_conversion_mapping(self.model)
        renamings = [x for x in transforms if isinstance(x, WeightRenaming)]
        converters = [x for x in transforms if isinstance(x, WeightConverter)]
        self.converter_for = {pattern: x for x in converters for pattern in x.source_patterns}

        # A group is the stored tensors that convert together, under the name of the first tensor that they yield.
        self.groups: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        self.group_of: dict[str, str] = {}
        prefix = self.model.base_model_prefix
        for key in sorted(source.shard_of, key=dot_natural_key):
            group, pattern = rename_source_key(key, renamings, converters, prefix, self.expected)
            if group not in self.expected:
                group, pattern = rename_source_key(key, [], [], prefix, self.expected)
            self.groups[group].append((key, pattern))
            targets = self.converter_for[pattern].target_patterns if pattern else [group]
            self.group_of |= {group.replace(targets[0], target): group for target in targets} | {group: group}

        # A checkpoint may store a tied tensor under either of its names.
        self.stored_as = {
            source_name: tied_name
            for tied_name, source_name in self.model.all_tied_weights_keys.items()
            if source_name not in self.group_of and tied_name in self.group_of
        }

    def has(self, name: str) -> bool:
        """Whether the checkpoint provides the model's tensor `name`."""
        return self.stored_as.get(name, name) in self.group_of

    def stored(self) -> list[str]:
        """The tensors that a copy of the model needs.

        Some checkpoints store both ends of a tie. Transformers compares those as it loads, so both must come along.
        """
        tied = self.model.all_tied_weights_keys
        return [name for name in self.expected if name not in tied or (self.has(name) and tied[name] in self.group_of)]

    def shards(self, names: Iterable[str]) -> set[str]:
        """The files that hold these tensors."""
        if missing := [name for name in names if not self.has(name)]:
            raise InputError(f"{self.source.name} lacks tensors that its config calls for: {name_some(missing)}.")
        groups = (self.group_of[self.stored_as.get(name, name)] for name in names)
        return {self.source.shard_of[key] for group in groups for key, _ in self.groups[group]}

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Each of these tensors, once, in any order."""
        wanted: dict[str, list[str]] = defaultdict(list)
        for name in names:
            wanted[self.group_of[self.stored_as.get(name, name)]].append(name)
        for group, group_names in wanted.items():
            tensors = self._convert(group)
            for name in group_names:
                yield name, self._checked(name, tensors.pop(self.stored_as.get(name, name)))

    def _checked(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.shape != (shape := self.expected[name].shape):
            raise InputError(
                f"{self.source.name}: {name} is {list(tensor.shape)}, and its config calls for {list(shape)}."
            )
        return tensor

    def _load(self, key: str) -> Tensor:
        # Opened afresh each time, so that the pages of a mapped file leave memory with the tensor.
        with self.source.open(self.source.shard_of[key]) as shard:
            if key not in shard.keys():  # noqa: SIM118
                raise InputError(f"{self.source.name}: {key} is not in {self.source.shard_of[key]}, as its index says.")
            tensor = shard.get_tensor(key)
        if (
            tensor.is_floating_point() and tensor.element_size() == 1
        ):  # its scales lie elsewhere, as in ModelOpt's files
            raise InputError(f"{self.source.name} is quantised: {key} has 8 bits. Use its full-precision checkpoint.")
        return tensor

    def _convert(self, group: str) -> dict[str, Tensor]:
        (key, pattern), *_ = self.groups[group]
        if pattern is None:
            return {group: self._load(key)}
        converter = copy.deepcopy(self.converter_for[pattern])
        for key, pattern in self.groups[group]:
            converter.add_tensor(group, key, pattern, partial(self._load, key))
        try:
            converted = converter.convert(group, model=self.model, config=self.model.config)
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"{self.source.name}: some part of {group} is missing or misshapen: {brief(error)}"
            ) from None
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}
