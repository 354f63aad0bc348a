"""Reads a checkpoint's tensors one at a time, for the commands that copy weights without loading a model.

A published file may name and lay out its tensors differently from the model in memory. For instance, it may store each
expert apart, where the model stacks them. Here a *key* is a tensor's name in the files, and a *name* is its name in the
model. Transformers' own renamings and converters lead from one to the other.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from ..base_errors import InputError, summarize_error, summarize_names
from ..base_families import language_model_class
from .loading import build_on_meta
from .source import Source


class _StoredTensor(NamedTuple):
    key: str
    pattern: str | None  # the source pattern of the converter that takes it, or None if it is used as it is


class Reader:
    """Gives a checkpoint's tensors under the names, and in the layout, that its model has in memory.

    Attributes:
        model: The model on the meta device.
        expected: That model's state dict, which has the shape of every tensor.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.model = build_on_meta(language_model_class(source.config), source.config)
        self.expected: dict[str, Tensor] = self.model.state_dict()
        # A group is the stored tensors that convert together. It is known by the name of the first that it yields.
        self._groups: dict[str, list[_StoredTensor]] = defaultdict(list)
        self._group_of: dict[str, str] = {}  # for each name that the checkpoint provides
        self._converter_of: dict[str, WeightConverter] = {}  # by source pattern
        self._find_groups()
        # A checkpoint may store a tied tensor under either of its names. This maps the usual one to the other.
        self._aliases: dict[str, str] = {}
        for tied_name, usual_name in self.model.all_tied_weights_keys.items():
            if usual_name not in self._group_of and tied_name in self._group_of:
                self._aliases[usual_name] = tied_name

    def _find_groups(self) -> None:
        transforms = get_model_conversion_mapping(self.model)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        for converter in converters:
            self._converter_of.update(dict.fromkeys(converter.source_patterns, converter))

        prefix = self.model.base_model_prefix
        for key in sorted(self.source.shard_of, key=dot_natural_key):  # so that expert 2 comes before expert 10
            group, pattern = rename_source_key(key, renamings, converters, prefix, self.expected)
            if group not in self.expected:  # the key may be the name in memory already
                group, pattern = rename_source_key(key, [], [], prefix, self.expected)
            self._groups[group].append(_StoredTensor(key, pattern))
            self._group_of[group] = group
            if pattern:  # a converter may split what it is given into several tensors
                targets = self._converter_of[pattern].target_patterns
                for target in targets:
                    self._group_of[group.replace(targets[0], target)] = group

    def has(self, name: str) -> bool:
        """Whether the checkpoint provides the model's tensor `name`."""
        return self._provided_name(name) in self._group_of

    def stored(self) -> list[str]:
        """The names of the tensors that a copy of the model must store.

        Tied tensors are stored once, unless this checkpoint has both. Transformers compares those as it loads, so both
        must be copied.
        """
        tied_to = self.model.all_tied_weights_keys
        names = []
        for name in self.expected:
            if name not in tied_to or (self.has(name) and tied_to[name] in self._group_of):
                names.append(name)
        return names

    def shards(self, names: Iterable[str]) -> set[str]:
        """The files that hold these tensors. It is an error if the checkpoint lacks any."""
        names = list(names)
        missing = [name for name in names if not self.has(name)]
        if missing:
            raise InputError(f"{self.source.name} lacks tensors that its config calls for: {summarize_names(missing)}.")
        shards: set[str] = set()
        for name in names:
            group = self._group_of[self._provided_name(name)]
            shards.update(self.source.shard_of[stored.key] for stored in self._groups[group])
        return shards

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Each of these names with its tensor, in any order. Only one group is in memory at a time."""
        names_by_group: dict[str, list[str]] = defaultdict(list)
        for name in names:
            names_by_group[self._group_of[self._provided_name(name)]].append(name)
        for group, group_names in names_by_group.items():
            tensors = self._convert(group)
            for name in group_names:  # popped, so that each is freed as soon as the caller lets go of it
                yield name, self._checked(name, tensors.pop(self._provided_name(name)))

    def _provided_name(self, name: str) -> str:
        return self._aliases.get(name, name)

    def _checked(self, name: str, tensor: Tensor) -> Tensor:
        expected_shape = self.expected[name].shape
        if tensor.shape != expected_shape:
            raise InputError(
                f"{self.source.name}: {name} is {list(tensor.shape)}, and its config calls for {list(expected_shape)}."
            )
        return tensor

    def _convert(self, group: str) -> dict[str, Tensor]:
        """The tensors that one group yields, by name."""
        first = self._groups[group][0]
        if first.pattern is None:
            return {group: self._load(first.key)}
        converter = copy.deepcopy(self._converter_of[first.pattern])  # it keeps the tensors that it is given
        for stored in self._groups[group]:
            converter.add_tensor(group, stored.key, stored.pattern, partial(self._load, stored.key))
        try:
            converted = converter.convert(group, model=self.model, config=self.model.config)
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"{self.source.name}: some part of {group} is missing or misshapen: {summarize_error(error)}"
            ) from None
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def _load(self, key: str) -> Tensor:
        filename = self.source.shard_of[key]
        # The file is opened afresh each time, so that its mapped pages leave memory with the tensor.
        with self.source.open(filename) as shard:
            if key not in shard.keys():  # noqa: SIM118
                raise InputError(f"{self.source.name}: {key} is not in {filename}, as its index says.")
            tensor = shard.get_tensor(key)
        # An 8-bit float means nothing without its scales, which lie elsewhere, as in ModelOpt's files.
        if tensor.is_floating_point() and tensor.element_size() == 1:
            raise InputError(f"{self.source.name} is quantised: {key} has 8 bits. Use its full-precision checkpoint.")
        return tensor
