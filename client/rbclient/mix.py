"""Drawing each batch from several buffers, in fixed shares."""

import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

from rbclient import arrays, samplers
from rbclient.buffer import ReplayBuffer, require_buffer
from rbclient.forms import FORMS, Form
from rbclient.options import DEFAULT, Timeout
from rbclient.tracing import is_tracing
from rbclient.trees import is_non_tensor, is_tensordict
from rbclient.windows import NestedKey
from rbserver import values
from rbserver.errors import ArgumentError, SchemaError
from rbserver.table.fields import Field
from rbserver.table.schema import Path, label

_WHOLE = 1 << 24  # Shares are counted in integers, so that a batch size may stay symbolic.


class Mix:
    """Each batch has the members' rows one after another. Shares are scaled to add up to 1.

    A member samples as it would alone, with its own sampler, and so waits for its rows if it is
    served or has a timeout. The others never make up for it.

    >>> mix = Mix({offline: 0.5, online: 0.5})
    >>> batch, info = mix.sample(256, return_info=True)
    >>> mix.update_priority(info, td_error)
    """

    def __init__(
        self, shares: Mapping[ReplayBuffer, float], *, batch_size: int | None = None
    ) -> None:
        if not isinstance(shares, Mapping) or not shares:
            raise ArgumentError(
                f"Mix needs a dict like {{offline: 0.5, online: 0.5}}, not {values.show(shares)}."
            )
        self._members = tuple(require_buffer("Each member of a Mix", member) for member in shares)
        totals = list(
            itertools.accumulate(values.real("A share", n, 1e18) for n in shares.values())
        )
        if not totals[-1]:
            raise ArgumentError("Every share is 0. Give a member more.")
        headers = [member._handle.table.header for member in self._members]
        if any(header.on_full for header in headers):
            raise ArgumentError(
                "A queue's rows would be lost whenever another member timed out. Mix replay tables."
            )
        self._ends = tuple(round(total / totals[-1] * _WHOLE) for total in totals)
        self._drawn = tuple(end > start for start, end in itertools.pairwise((0, *self._ends)))
        self._prioritized = tuple(
            drawn and header.priorities is not None
            for drawn, header in zip(self._drawn, headers, strict=True)
        )
        self._batch_size = None if batch_size is None else values.whole("batch_size", batch_size, 1)
        self._checked: set[tuple[Any, ...]] = set()

    def sample(
        self,
        batch_size: int | None = None,
        *,
        keys: list[NestedKey] | None = None,
        return_info: bool = False,
        timeout: Timeout = DEFAULT,
    ) -> Any:
        """As a buffer's. `info["source"]` is the place of each row's member among the shares."""
        count = self._batch_size if batch_size is None else batch_size
        if count is None:
            raise ArgumentError("No batch size is set. Pass one, or give the Mix batch_size=.")
        if not is_tracing():
            count = values.whole("batch_size", count, 1)
        batches, infos, form_keys, start = [], [], [], 0
        for source, member in enumerate(self._members):
            end = (count * self._ends[source] + _WHOLE // 2) // _WHOLE
            if end > start:
                batch, info = member.sample(
                    end - start, keys=keys, return_info=True, timeout=timeout
                )
                batches.append(batch)
                infos.append({**info, "source": _filled(info["row_id"], source, "int64")})
                form_keys.append(member._handle.key)
                texts = member._handle.varying
            start = end
        self._check(tuple(form_keys), None if keys is None else tuple(keys))
        batch = _join(batches, texts)
        if not return_info:
            return batch
        if any(self._prioritized):
            for info in infos:
                if "priority_weight" not in info:
                    info["priority_weight"] = _filled(info["row_id"], 1, "float32")
        return batch, _join(infos)

    def _check(self, form_keys: tuple[str, ...], keys: Any) -> None:
        if is_tracing():
            from rbclient import trace_time  # It imports torch.

            trace_time.check_mixable(form_keys, keys)
        elif (form_keys, keys) not in self._checked:
            check_forms([FORMS[key] for key in form_keys], None if keys is None else list(keys))
            self._checked.add((form_keys, keys))

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield self.sample()

    def update_priority(
        self, info: Any, priority: Any, *, reduce: Literal["max", "mean"] = "max"
    ) -> None:
        """Give each member that keeps priorities those of its own rows."""
        if not any(self._prioritized):
            raise samplers.no_priorities()
        for source, member in enumerate(self._members):
            if self._prioritized[source]:
                member.update_priority(_share_of(info, source), priority, reduce=reduce)

    def update(self, info: Any, fields: Any) -> None:
        """Rewrite fields of each member's own rows."""
        for source, member in enumerate(self._members):
            if self._drawn[source]:
                member.update(_share_of(info, source), fields)


def check_forms(forms: list[Form], keys: Any) -> None:
    """Refuse members whose batches cannot be joined. Floats may differ in width."""

    def kind(entry: object) -> object:
        is_float = isinstance(entry, Field) and "float" in entry.dtype
        return entry.shape if is_float else entry  # type: ignore[attr-defined]

    def style(form: Form) -> object:
        info = [key for key in form.info_keys if key != "priority_weight"]
        return form.output, form.device, form.window_shape, info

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


def _filled(like: Any, value: int, dtype: str) -> Any:
    """One for each draw."""
    if isinstance(like, np.ndarray):
        return np.full(like.shape[:1], value, dtype)
    return like.new_full(like.shape[:1], value, dtype=getattr(sys.modules["torch"], dtype))


def _join(parts: list[Any], texts: tuple[Path, ...] = (), path: Path = ()) -> Any:
    """`texts` says which lists hold strings, one for each row, and are no containers."""
    first = parts[0]
    if isinstance(first, np.ndarray) and is_tracing():  # Where an array has no dtype to ask for.
        return _join([sys.modules["torch"].from_numpy(part) for part in parts]).numpy()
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
    listed = isinstance(first, list | tuple)
    keys, *others = [list(range(len(part)) if listed else part.keys()) for part in parts]
    if any(set(other) != set(keys) for other in others):
        raise SchemaError("The members' transforms give different keys. Give them the same one.")
    joined = {
        key: _join([part[key] if listed else part.get(key) for part in parts], texts, (*path, key))
        for key in keys
    }
    if is_tensordict(first):
        return type(first)(joined, (sum([part.shape[0] for part in parts]), *first.shape[1:]))
    if isinstance(first, tuple) and type(first) is not tuple:
        return type(first)(*joined.values())
    return type(first)(joined.values()) if listed else joined


def _share_of(info: Any, source: int) -> dict[str, Any]:
    """The info, with the other members' rows made into padding."""
    if not hasattr(info, "keys") or "source" not in list(info.keys()):
        raise ArgumentError("The info has no 'source'. Pass the info that the Mix's sample() gave.")
    own, share = info["source"] == source, {key: info[key] for key in list(info.keys())}
    for key in ("row_id", "anchor_id"):
        if key in share:
            share[key] = (share[key] + 1) * (
                own[:, None] if share[key].ndim > own.ndim else own
            ) - 1
    return share
