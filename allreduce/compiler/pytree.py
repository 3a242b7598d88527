"""Pytrees: the nested tuples, lists, dicts and quantised arrays of arguments and results."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from allreduce.arrays import NUMPY, Array, library_of_type
from allreduce.ops.dispatch import inspect_array
from allreduce.ops.quantized import Quantized

PyTree: TypeAlias = Any

_SEQUENCES = (tuple, list)


@functools.lru_cache(256)
def is_array(kind: type) -> bool:
    try:
        library_of_type(kind)
    except TypeError:
        return False
    return True


def map_leaves(
    function: Callable[[Any], Any], tree: PyTree, copies: list[Any] | None = None
) -> PyTree:
    """Return a pytree with a function applied to each leaf.

    A container is copied only if a leaf changes. Copies of lists and dicts are added to `copies`.
    """
    kind: type = type(tree)
    if kind is Quantized:
        data = function(tree.data)
        return tree if data is tree.data else Quantized(data, tree.format)
    if not _is_container(kind):
        return function(tree)
    old = items_of(tree)
    new = [map_leaves(function, each, copies) for each in old]
    if are_same(old, new):
        return tree
    if issubclass(kind, tuple):
        return tuple.__new__(kind, new)
    copy = dict(zip(tree, new, strict=True)) if kind is dict else new
    if copies is not None:
        copies.append(copy)
    return copy


def signature(tree: PyTree, arrays: list[Array], addresses: list[int]) -> object:
    """Return a key of all that a trace may depend on, and list the arrays in `map_leaves` order."""
    kind: type = type(tree)
    if is_array(kind):
        address, meta = inspect_array(tree)
        arrays.append(tree)
        addresses.append(address)
        is_writable = meta.library is not NUMPY or tree.flags.writeable
        # The class and the names of its own attributes are for `isinstance` and `hasattr`.
        return meta, is_writable, kind, *getattr(tree, "__dict__", ())
    if kind is Quantized:
        return signature(tree.data, arrays, addresses), tree.format
    if _is_container(kind):
        keys = tuple(tree) if kind is dict else ()
        return kind, keys, *[signature(each, arrays, addresses) for each in items_of(tree)]
    # As numbers, 0.0 equals -0.0, and NaN not even itself.
    return kind, repr(tree) if isinstance(tree, float | np.floating) else tree


def holds(value: Any, kind: type) -> bool:
    """Whether an object has something of this kind among its own items or fields."""
    if isinstance(value, Mapping):
        members = list(value.values())
    elif dataclasses.is_dataclass(value):
        members = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        members = list(getattr(value, "__dict__", {}).values())
    return _has_leaf(members, kind)


def _has_leaf(tree: PyTree, kind: type) -> bool:
    own_kind: type = type(tree)
    if _is_container(own_kind):
        return any(_has_leaf(each, kind) for each in items_of(tree))
    return isinstance(tree.data if own_kind is Quantized else tree, kind)


def items_of(container: Any) -> list[Any]:
    return list(container.values() if type(container) is dict else container)


def are_same(first: list[Any], second: list[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))


@functools.lru_cache(256)
def _is_container(kind: type) -> bool:
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return kind in _SEQUENCES or kind is dict or is_named_tuple
