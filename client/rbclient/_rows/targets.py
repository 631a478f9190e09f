"""The caller's own arrays, given as `out=`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rbclient._rows import arrays
from rbclient._rows.trees import is_non_tensor, take_apart
from rbserver.errors import ArgumentError
from rbserver.table.plans import Arrays
from rbserver.table.schema import Path, label, paths_of


def not_for_packed() -> ArgumentError:
    return ArgumentError("A packed batch's size varies, so it fits no out=. Leave one out.")


def leaves_by_path(tree: object) -> dict[Path, Any]:
    leaves: list[Any] = []
    return dict(zip(paths_of(take_apart(tree, leaves)), leaves, strict=True))


def _problem(leaf: Any, shape: tuple[int, ...], dtype: object) -> str | None:
    if isinstance(leaf, np.ndarray) and not isinstance(dtype, np.dtype):
        return "a NumPy array. Give a tensor"
    if isinstance(dtype, np.dtype):
        if not (isinstance(leaf, np.ndarray) and leaf.flags.writeable):
            return "no writable NumPy array. Give one"
    elif not arrays.is_tensor(leaf):
        return f"a {type(leaf).__name__}. Give a tensor"
    elif leaf.requires_grad:
        return "a tensor that requires grad. Detach it"
    elif not (
        leaf.is_contiguous()
        or all(s or n == 1 for s, n in zip(leaf.stride(), leaf.shape, strict=True))
    ):
        return "an expanded tensor. Clone it"
    elif not leaf.is_meta and (problem := arrays.tensor_problem(leaf)):
        return problem
    if leaf.shape != shape or leaf.dtype != dtype:
        return f"{leaf.dtype}{list(leaf.shape)}, but the batch has {dtype}{list(shape)}. Match that"
    return None


def checked(
    out: object, paths: Sequence[Path], specs: Sequence[tuple[tuple[int, ...], Any]]
) -> Arrays:
    """The leaves of `out` in the order of `paths`, if each has its shape and dtype."""
    found = leaves_by_path(out)
    if any(isinstance(leaf, str) or is_non_tensor(leaf) for leaf in found.values()):
        raise ArgumentError(
            'out= holds arrays only. Give text as {"bytes": ..., "length": ...}, or leave it out '
            "with keys=."
        )
    for path in (*paths, *found) if found.keys() != set(paths) else ():
        if (path in found) != (path in paths):
            verb = "has an extra" if path in found else "lacks"
            raise ArgumentError(f"out= {verb} {label(path)}. Give it the form of a sampled batch.")
    for path, spec in zip(paths, specs, strict=True):
        if problem := _problem(found[path], *spec):
            raise ArgumentError(f"In out=, {label(path)} is {problem}.")
    leaves = [found[path] for path in paths]
    if len(set(map(id, leaves))) < len(leaves):
        raise ArgumentError("out= has the same array for two fields. Give each its own.")
    return leaves


def fill(targets: Arrays, sources: Arrays) -> None:
    """A target that is its own source has been filled by a kernel, unknown to autograd."""
    for target, source in zip(targets, sources, strict=False):
        if isinstance(target, np.ndarray):
            if target is not source:
                target[...] = source
        elif target is source:
            arrays.torch().autograd.graph.increment_version(target)
        else:
            target.copy_(source, non_blocking=target.is_cuda)


def fill_from(out: object, batch: object) -> None:
    sources = leaves_by_path(batch)
    specs = [(tuple(leaf.shape), leaf.dtype) for leaf in sources.values()]
    fill(checked(out, list(sources), specs), list(sources.values()))
