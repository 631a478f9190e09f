"""Batches that have been prefetched, in a checkpoint. TorchRL pickles them."""

import shutil
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict

from rbclient._rows.trees import is_tensordict
from rbclient.integrations.torchrl import _loading


def dump(queue: Iterable["Future[Any]"], folder: Path) -> Any:
    """Returns what `load` needs beside the folder. Batches of other objects are left out."""
    parts: dict[str, Any] = {}

    def described(node: Any) -> Any:
        if isinstance(node, torch.Tensor) or is_tensordict(node):
            parts[name := str(len(parts))] = node.detach().clone()
            return name
        if type(node) is dict:
            return ["dict", [[key, described(child)] for key, child in node.items()]]
        if type(node) in (list, tuple):
            return [type(node).__name__, [described(child) for child in node]]
        raise TypeError

    shutil.rmtree(folder, ignore_errors=True)
    try:
        outline = [described(batch.result()) for batch in queue if not batch.exception()]
    except TypeError:
        return []
    if parts:
        TensorDict(parts).memmap(folder)
    return outline


def load(outline: Any, folder: Path) -> list["Future[Any]"]:
    parts = _loading.load_memmap(folder).clone() if outline else None

    def built(node: Any) -> Any:
        if isinstance(node, str):
            return parts[node]  # type: ignore[index]
        kind, children = node
        if kind == "dict":  # JSON has made lists of nested keys.
            return {tuple(k) if isinstance(k, list) else k: built(v) for k, v in children}
        return (tuple if kind == "tuple" else list)(map(built, children))

    queue: list[Future[Any]] = [Future() for _ in outline or ()]
    for batch, node in zip(queue, outline or (), strict=True):
        batch.set_result(built(node))
    return queue
