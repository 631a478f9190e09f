"""Joining the batches of several buffers."""

import sys
from typing import Any

import numpy as np

from rbclient._rows import arrays
from rbclient._rows.forms import Form
from rbclient._rows.trees import is_non_tensor, is_tensordict
from rbclient._torch.detect import is_tracing
from rbserver.errors import ArgumentError, SchemaError
from rbserver.table.fields import Entry, Field
from rbserver.table.schema import Path, label


def check_forms(forms: list[Form], keys: Any) -> None:
    """Refuse members whose batches cannot be joined. Floats may differ in width."""

    def kind(entry: Entry | None) -> object:
        is_float = isinstance(entry, Field) and "float" in entry.dtype
        return entry.shape if is_float else entry and entry.plain()  # type: ignore[union-attr]

    def style(form: Form) -> object:
        info = [own.name for own in form.info if own.name not in ("priority_weight", "steps")]
        return form.output, form.device, form.window_shape, dict(form.schema.steps), info

    first, *others = (form if keys is None else form.select(keys) for form in forms)
    for other in others:
        if style(other) != style(first):
            raise ArgumentError(
                "The members of a Mix must have the same output, device and kind of window, unlike "
                f"{style(first)} and {style(other)}. Give them the same options."
            )
        for path in (*first.schema.entries, *other.schema.entries):
            one, two = (form.schema.entries.get(path) for form in (first, other))
            if kind(one) != kind(two):
                raise SchemaError(
                    f"One member of the Mix has {label(path)} as {one or 'absent'}, and another as "
                    f"{two or 'absent'}. Store them alike, or sample the rest with keys=."
                )


def join(parts: list[Any], texts: tuple[Path, ...] = (), path: Path = ()) -> Any:
    """`texts` says which lists hold strings, one for each row, and are no containers."""
    first = parts[0]
    if isinstance(first, np.ndarray) and is_tracing():  # Where an array has no dtype to ask for.
        return join([sys.modules["torch"].from_numpy(part) for part in parts]).numpy()
    if isinstance(first, np.ndarray):
        return np.concatenate(parts, dtype=first.dtype if first.dtype.kind == "f" else None)
    if arrays.is_tensor(first):  # A transform may have changed any member's dtype.
        same = [part.to(first.dtype) for part in parts] if first.is_floating_point() else parts
        return sys.modules["torch"].cat(same)
    if is_non_tensor(first):
        rows = [row for part in parts for row in part.unbind(0)]
        return sys.modules["tensordict"].NonTensorStack(*rows)
    if isinstance(first, list) and path in texts:
        return [row for part in parts for row in part]
    listed = isinstance(first, (list, tuple))
    keys, *others = [list(range(len(part)) if listed else part.keys()) for part in parts]
    if any(set(other) != set(keys) for other in others):
        raise SchemaError("The members' transforms give different keys. Give them the same one.")
    joined = {
        key: join([part[key] if listed else part.get(key) for part in parts], texts, (*path, key))
        for key in keys
    }
    if is_tensordict(first):
        rows = [sum([part.shape[0] for part in parts])] if first.shape else []  # Or it is packed.
        return type(first)(joined, (*rows, *first.shape[1:]))
    if isinstance(first, tuple) and type(first) is not tuple:
        return type(first)(*joined.values())
    return type(first)(joined.values()) if listed else joined
