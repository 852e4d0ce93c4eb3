"""The description of an array message, which is JSON.

It is `[tree, kinds]`. A tree is `null` for the next array, `["list", trees]`, `["tuple", trees]`
or `["dict", trees, keys]`.
"""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from ._libraries import DescribeDlpack, Kind, Unusable, describe, maker

_MAX_DEPTH = 32
_MAX_AXES = 64

Place = tuple[str | int, ...]


def flatten(value: object, dlpack: DescribeDlpack) -> tuple[bytes, list[tuple[object, Place]]]:
    """Describes a value, and lists its arrays with their places in it."""
    arrays: list[tuple[object, Place]] = []
    tree = _walk(value, (), arrays)
    kinds = []
    for array, place in arrays:
        try:
            kinds.append(describe(array, dlpack))
        except TypeError as error:
            locate(error, place)
            raise
    return json.dumps([tree, kinds]).encode(), arrays


def _walk(value: object, place: Place, arrays: list[tuple[object, Place]]) -> object:
    if len(place) > _MAX_DEPTH:
        raise ValueError(f"dicts, lists and tuples can nest {_MAX_DEPTH} deep at most")
    if isinstance(value, list | tuple):
        trees = [_walk(item, (*place, at), arrays) for at, item in enumerate(value)]
        return "list" if isinstance(value, list) else "tuple", trees
    if isinstance(value, Mapping):
        if not all(map(_is_key, value)):
            raise TypeError("the keys of a dict of arrays must be strings or integers")
        return "dict", [_walk(value[key], (*place, key), arrays) for key in value], [*value]
    arrays.append((value, place))
    return None


def locate(error: BaseException, place: Place) -> None:
    if place:
        error.add_note("It is at value" + "".join(f"[{step!r}]" for step in place))


def allocate(description: bytes, lens: list[int], device: object) -> tuple[object, list[Any]] | str:
    """Makes the value that a description describes and lists its arrays, or says why it cannot."""
    try:
        tree, kinds = _read(description)
        makers = [maker(kind, device) for kind in kinds]
    except Unusable as why:
        return str(why)
    if lens != [
        math.prod(kind.shape) * size for kind, (size, _) in zip(kinds, makers, strict=True)
    ]:
        return "its shapes do not fit its bytes"
    arrays = [make() for _, make in makers]
    return _build(tree, iter(arrays)), arrays


def _is_key(key: object) -> bool:
    return isinstance(key, str | int)


def _read(description: bytes) -> tuple[Any, list[Kind]]:
    try:
        tree, fields = json.loads(description.decode())
        kinds = [Kind(*kind) for kind in fields]
        if _count(tree, 0) == len(kinds) and all(map(_is_sound, kinds)):
            return tree, kinds
    except (ValueError, TypeError, RecursionError):
        pass
    raise Unusable("its header is malformed")


def _is_sound(kind: Kind) -> bool:
    return (
        [*map(type, kind)] == [str, bool, str, list]
        and len(kind.shape) <= _MAX_AXES
        and all(type(extent) is int and 0 <= extent < 2**63 for extent in kind.shape)
    )


def _count(tree: Any, depth: int) -> int:
    """The arrays in a tree, which must be well formed."""
    match tree:
        case None:
            return 1
        case ["list" | "tuple", [*trees]] if depth <= _MAX_DEPTH:
            pass
        case ["dict", [*trees], [*keys]] if depth <= _MAX_DEPTH and len(set(keys)) == len(
            trees
        ) == sum(map(_is_key, keys)):
            pass
        case _:
            raise ValueError
    return sum(_count(branch, depth + 1) for branch in trees)


def _build(tree: Any, arrays: Iterator[object]) -> object:
    if tree is None:
        return next(arrays)
    items = [_build(branch, arrays) for branch in tree[1]]
    if tree[0] == "dict":
        return dict(zip(tree[2], items, strict=False))
    return items if tree[0] == "list" else tuple(items)
