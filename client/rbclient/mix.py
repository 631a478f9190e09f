"""Drawing each batch from several buffers, in fixed shares."""

import contextlib
import itertools
import operator
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

from rbclient._handle.handle import Handle
from rbclient._handle.updating import has_keys
from rbclient._rows import arrays
from rbclient._rows import shares as sharing
from rbclient._rows.forms import FORMS
from rbclient._rows.joining import check_forms, join
from rbclient._rows.trees import each
from rbclient._torch.detect import is_tracing
from rbclient.buffer import ReplayBuffer, require_buffer
from rbclient.options import DEFAULT, Timeout, refuse_setting
from rbclient.windows.keys import NestedKey
from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.table.samplers.prioritized import no_priorities


class Mix:
    """Each batch has the members' rows one after another. Shares are scaled to add up to 1.

    A member samples as it would alone, with its own sampler, and so waits for its rows if it is
    served or has a timeout. The others never make up for it.

    >>> offline, online = ReplayBuffer(9), ReplayBuffer(9, sampler=Prioritized())
    >>> index = offline.add(0.0), online.add(1.0)
    >>> mix = Mix({offline: 0.5, online: 0.5})
    >>> batch, info = mix.sample(256, return_info=True)
    >>> mix.update_priority(info, batch.abs())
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
        self._ends = tuple(round(total / totals[-1] * sharing.WHOLE) for total in totals)
        self._drawn = tuple(end > start for start, end in itertools.pairwise((0, *self._ends)))
        self._prioritized = tuple(
            drawn and header.priorities is not None
            for drawn, header in zip(self._drawn, headers, strict=True)
        )
        self._batch_size = None if batch_size is None else values.whole("batch_size", batch_size, 1)
        self._checked: set[tuple[Any, ...]] = set()

    def __setattr__(self, name: str, value: object) -> None:
        if type(self) is Mix:
            refuse_setting("Mix", name, ("shares", "batch_size"))
        super().__setattr__(name, value)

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
        if is_tracing():
            return self._sample_traced(count, keys, return_info, timeout)
        count = values.whole("batch_size", count, 1)
        first = self._members[0]._handle.reader
        counts, mixed = sharing.counts(self._ends, count, first.mixed), first.mixed
        first.mixed += sum(sharing.most(self._ends, count)) > count
        with contextlib.ExitStack() as on_error:
            on_error.callback(setattr, first, "mixed", mixed)
            parts = {}
            for source, member in enumerate(self._members):
                if counts[source]:
                    undo = member._handle.reader.undoing(member._handle)
                    parts[source] = member.sample(
                        counts[source], keys=keys, return_info=True, timeout=timeout
                    )
                    on_error.callback(undo)
            result = self._joined(parts, keys, return_info)
            on_error.pop_all()
        return result

    def _sample_traced(self, count: int, keys: Any, return_info: bool, timeout: Timeout) -> Any:
        """A graph's shapes are fixed. So where shares are rounded, each member's rows are padded to
        its largest count, and the padding is then left out."""
        from rbclient._compile import calls, constants  # It imports torch.

        most, parts = sharing.most(self._ends, count), {}
        rounded = sum(most) > count
        if rounded and any(member._handle.resident for member in self._members):
            constants.refuse_rounding(operator.index(count))
        if rounded:
            counts, places = calls.share_out(self._members[0]._handle, self._ends, count)
        for source, member in enumerate(self._members):
            if most[source] > 0 and rounded:
                handle = member._handle
                batch, info = calls.sample(
                    handle, most[source], keys, True, timeout, counts[source]
                )
                parts[source] = handle.transform(batch) if handle.transform else batch, info
            elif most[source] > 0:
                parts[source] = member.sample(
                    most[source], keys=keys, return_info=True, timeout=timeout
                )
        result = self._joined(parts, keys, return_info)
        if not rounded:
            return result
        index = places.numpy() if self._members[0]._handle.numpy else places
        kept = [
            each(tree, lambda rows: rows[index]) for tree in (result if return_info else [result])
        ]
        return (*kept,) if return_info else kept[0]

    def _joined(self, parts: dict[int, tuple[Any, Any]], keys: Any, return_info: bool) -> Any:
        handles = [self._members[source]._handle for source in parts]
        self._check(
            tuple([handle.key for handle in handles]), None if keys is None else tuple(keys)
        )
        batches = [batch for batch, _ in parts.values()]
        if (
            not is_tracing()
            and (first := self._members[self._drawn.index(True)]._handle) is not handles[0]
        ):
            batches = _no_rows(first, handles, keys) + batches
        batch = join(batches, handles[-1].varying)
        if not return_info:
            return batch
        infos = [
            {**info, "source": _filled(info["row_id"], source, "int64")}
            for source, (_, info) in parts.items()
        ]
        if any(self._prioritized):
            for info in infos:
                if "priority_weight" not in info:
                    info["priority_weight"] = _filled(info["row_id"], 1, "float32")
        return batch, join(infos)

    def _check(self, form_keys: tuple[str, ...], keys: Any) -> None:
        if is_tracing():
            from rbclient._compile import constants  # It imports torch.

            constants.check_mixable(form_keys, keys)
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
            raise no_priorities()
        for member, share in self._shares(info, self._prioritized):
            member.update_priority(share, priority, reduce=reduce)

    def update(self, info: Any, fields: Any) -> None:
        """Rewrite fields of each member's own rows."""
        for member, share in self._shares(info, self._drawn):
            member.update(share, fields)

    def _shares(self, info: Any, chosen: tuple[bool, ...]) -> list[tuple[ReplayBuffer, Any]]:
        """The calls of an update. Those after the first are rehearsed before it, with no row that
        they could change, so that a refusal changes nothing."""
        calls = [
            (member, _share_of(info, source))
            for source, member in enumerate(self._members)
            if chosen[source] and (is_tracing() or member._handle.key or _has_rows(info, source))
        ]
        return [(member, _rehearsal(member, share)) for member, share in calls[1:]] + calls


def _no_rows(first: Handle, others: list[Handle], keys: Any) -> list[Any]:
    """An empty batch, if one is needed, which gives floats the width of a member that sat out."""
    form = first.find_form()
    if form is None or first.transform or all(other.key == first.key for other in others):
        return []
    check_forms([form, FORMS[others[0].key]], keys)
    form = form if keys is None else form.select(keys)
    leaves = [
        np.zeros(shape, dtype)
        if first.numpy
        else arrays.torch().zeros(
            shape, dtype=dtype, device="cpu" if n in form.on_host else form.device or "cpu"
        )
        for n, (shape, dtype) in enumerate(form.specs(0))
    ]
    return [] if any(other.transform for other in others) else [form.assemble(leaves)]


def _filled(like: Any, value: int, dtype: str) -> Any:
    """One for each draw."""
    if isinstance(like, np.ndarray):
        return np.full(like.shape[:1], value, dtype)
    return like.new_full(like.shape[:1], value, dtype=getattr(sys.modules["torch"], dtype))


def _share_of(info: Any, source: int) -> dict[str, Any]:
    """The info, with the other members' rows made into padding."""
    if not has_keys(info) or "source" not in list(info.keys()):
        raise ArgumentError("The info has no 'source'. Pass the info that the Mix's sample() gave.")
    own, share = info["source"] == source, {key: info[key] for key in list(info.keys())}
    for key in ("row_id", "anchor_id"):
        if key in share:
            share[key] = (share[key] + 1) * (
                own[:, None] if share[key].ndim > own.ndim else own
            ) - 1
    return share


def _has_rows(info: Any, source: int) -> bool:
    return bool((_share_of(info, source)["source"] == source).any())


def _rehearsal(member: ReplayBuffer, share: dict[str, Any]) -> dict[str, Any]:
    """Only the ids that the member would refuse are left. Those of shards have no one bound."""
    bound = 2**63 - 1 if member._handle.sharded else member.cursor
    ids = {key: share[key] for key in ("row_id", "anchor_id") if key in share}
    return {**share, **{k: (n + 1) * ((n >= bound) | (n < -1)) - 1 for k, n in ids.items()}}
