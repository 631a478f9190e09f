"""Drawing each batch from several buffers, in given shares."""

import sys
from collections.abc import Collection, Iterator, Mapping
from types import MappingProxyType
from typing import Any, Literal

import numpy as np

from rbclient._handle.handle import Handle
from rbclient._handle.mixing import Mixer
from rbclient._handle.updating import has_keys
from rbclient._rows import arrays, targets
from rbclient._rows import shares as sharing
from rbclient._rows.forms import FORMS, with_masks
from rbclient._rows.joining import check_forms, join
from rbclient._rows.trees import each
from rbclient._torch.detect import is_tracing, untraced
from rbclient.buffer import ReplayBuffer, require_buffer
from rbclient.options import DEFAULT, Timeout, refuse_setting
from rbclient.windows.keys import NestedKey
from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.table.samplers.prioritized import no_priorities


class Mix:
    """Each batch has the members' rows one after another. Shares are scaled to add up to 1.

    A member samples as it would alone, with its own sampler, and so waits for its rows if it is
    served or has a timeout. With `on_empty="skip"`, the others make up for one that has too few.

    >>> offline, online = ReplayBuffer(9), ReplayBuffer(9, sampler=Prioritized())
    >>> index = offline.add(0.0), online.add(1.0)
    >>> mix = Mix({offline: 0.5, online: 0.5})
    >>> batch, info = mix.sample(256, return_info=True)
    >>> mix.update_priority(info, batch.abs())
    """

    def __init__(
        self,
        shares: Mapping[ReplayBuffer, float],
        *,
        batch_size: int | None = None,
        on_empty: Literal["wait", "skip"] = "wait",
    ) -> None:
        if not isinstance(shares, Mapping) or not shares:
            raise ArgumentError(
                f"Mix needs a dict like {{offline: 0.5, online: 0.5}}, not {values.show(shares)}."
            )
        self._members = tuple(require_buffer("Each member of a Mix", member) for member in shares)
        handles = [member._handle for member in self._members]
        if any(handle.table.header.on_full for handle in handles):
            raise ArgumentError(
                "A queue's rows would be lost whenever another member timed out. Mix replay tables."
            )
        values.choice("on_empty", on_empty, ("wait", "skip"))
        self._has_resident = any(handle.resident for handle in handles)
        if on_empty == "skip" and self._has_resident:
            raise ArgumentError(
                'A resident table cannot say that it is empty without waiting, so on_empty="skip" '
                "cannot pass over it. Set the Mix's shares once it has rows."
            )
        count = None if batch_size is None else values.whole("batch_size", batch_size, 1)
        self._mixer = Mixer(handles, count, on_empty == "skip")
        self._mixer.set_shares(list(shares.values()))
        self._transforms = any(handle.transform for handle in handles)
        # Whether a graph may call each member itself, for a fixed number of rows.
        self._is_fixed = self._has_resident or (self._transforms and on_empty == "wait")
        self._prioritized = tuple(handle.table.header.priorities is not None for handle in handles)
        self._checked: set[tuple[Any, ...]] = set()

    def __setattr__(self, name: str, value: object) -> None:
        if type(self) is Mix:
            refuse_setting("Mix", name, ("on_empty", "batch_size"))
        super().__setattr__(name, value)

    @property
    def shares(self) -> Any:
        """By member, adding up to 1. Set it to such a dict, or to a list in the members' order."""
        return MappingProxyType(dict(zip(self._members, self._mixer.shares, strict=True)))

    @shares.setter
    @untraced
    def shares(self, given: Any) -> None:
        if isinstance(given, Mapping) and given.keys() == set(self._members):
            given = [given[member] for member in self._members]
        if (
            isinstance(given, Mapping | str)
            or not isinstance(given, Collection)
            or len(given) != len(self._members)
        ):
            raise ArgumentError(
                f"shares must have a number for each of the Mix's {len(self._members)} members, in "
                f"a dict or a list, unlike {values.show(given)}."
            )
        self._mixer.set_shares(list(given))
        self._is_fixed = self._has_resident

    def sample(
        self,
        batch_size: int | None = None,
        *,
        keys: list[NestedKey] | None = None,
        return_info: bool = False,
        timeout: Timeout = DEFAULT,
        out: Any = None,
        where: Mapping[NestedKey, Any] | None = None,
        packed: bool = False,
    ) -> Any:
        """As a buffer's. `info["source"]` is the place of each row's member among the shares."""

        def draw(source: int, rows: int, timeout: Timeout) -> Any:
            member = self._members[source]
            return member.sample(
                rows, keys=keys, return_info=True, timeout=timeout, where=where, packed=packed
            )

        def joined(parts: list[tuple[int, Any]]) -> Any:
            result = self._joined(parts, keys, return_info, packed)
            if out is None:
                return result
            fill(out, result[0] if return_info else result)
            return (out, result[1]) if return_info else out

        if packed and out is not None:
            raise targets.not_for_packed()
        fill: Any = targets.fill_from
        if not is_tracing():
            return self._mixer.parts(
                self._mixer.checked_batch_size(batch_size), timeout, draw, joined
            )
        from rbclient._compile import calls, constants  # It imports torch.

        count, fill = calls.batch_size_of(self._mixer, batch_size), calls.fill
        if self._is_fixed and sum(counts := sharing.most(self._mixer.ends, count)) == count:
            return joined(
                [(n, draw(n, rows, timeout)) for n, rows in enumerate(counts) if rows > 0]
            )
        if self._has_resident:
            constants.refuse(
                "The shares of this Mix do not divide the batch, and compiled code cannot round "
                "them for a resident table. Choose a batch size that they divide."
            )
        if packed and self._transforms:
            constants.refuse(
                "Compiled code cannot give packed rows to a member's transform. Apply it after the "
                "sample."
            )
        wants_info = bool(return_info) or self._transforms
        result = calls.sample(self._mixer, count, keys, wants_info, timeout, where, packed)
        batch, info = result if wants_info else (result, None)
        batch = self._transformed(batch, info) if self._transforms else batch
        if out is not None:
            fill(out, batch)
        batch, masks = batch if out is None else out, self._members[0]._handle.masks
        return (batch, with_masks(info, masks) if masks else info) if return_info else batch

    def _transformed(self, batch: Any, info: Any) -> Any:
        """A graph's shapes are fixed. So each transform gets a whole batch, in which one of its
        member's rows stands in for those of the others."""
        torch = sys.modules["torch"]
        sources = torch.as_tensor(info["source"])
        places, parts = torch.arange(len(sources), device=sources.device), []

        def rows_at(tree: Any, index: Any) -> Any:
            index = index.numpy() if self._members[0]._handle.numpy else index
            return each(tree, lambda rows: rows[index])

        for source, member in enumerate(self._members):
            own, transform = sources == source, member._handle.transform
            part = rows_at(batch, torch.where(own, places, own.int().argmax()))
            parts.append(transform(part) if transform else part)
        return rows_at(join(parts), sources * len(sources) + places)

    def _joined(
        self, parts: list[tuple[int, Any]], keys: Any, return_info: bool, packed: bool
    ) -> Any:
        handles = [self._members[source]._handle for source, _ in parts]
        self._check(
            tuple([handle.key for handle in handles]), None if keys is None else tuple(keys)
        )
        batches = [batch for _, (batch, _) in parts]
        if (
            not is_tracing()
            and (first := self._members[list(map(bool, self._mixer.shares)).index(True)]._handle)
            is not handles[0]
        ):
            batches = _no_rows(first, handles, keys, packed) + batches
        batch = join(batches, handles[-1].varying)
        if not return_info:
            return batch
        infos = [
            {key: own for key, own in info.items() if key not in self._mixer.lacking}
            | {"source": _filled(info["row_id"], source, "int64")}
            for source, (_, info) in parts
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
            check_forms(
                [FORMS[key].batch for key in form_keys], None if keys is None else list(keys)
            )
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
        for member, share in self._shares(info, (True,) * len(self._members)):
            member.update(share, fields)

    def remove(self, info: Any) -> int:
        """Take sampled rows out of their own members, and return how many."""
        shares = [_share_of(info, source)["row_id"] for source in range(len(self._members))]
        pairs = zip(self._members, shares, strict=True)
        return sum([member.remove({"row_id": ids}) for member, ids in pairs])

    def _is_drawn(self, source: int) -> bool:
        return bool(self._mixer.shares[source] and self._members[source]._handle.key)

    def _shares(self, info: Any, chosen: tuple[bool, ...]) -> list[tuple[ReplayBuffer, Any]]:
        """The calls of an update. Those after the first are rehearsed before it, with no row that
        they could change, so that a refusal changes nothing."""
        calls = [
            (member, _share_of(info, source))
            for source, member in enumerate(self._members)
            if chosen[source]
            and (is_tracing() or self._is_drawn(source) or _has_rows(info, source))
        ]
        return [(member, _rehearsal(member, share)) for member, share in calls[1:]] + calls


def _no_rows(first: Handle, others: list[Handle], keys: Any, packed: bool) -> list[Any]:
    """An empty batch, if one is needed, which gives floats the width of a member that sat out."""
    form = first.find_form() and first.batch_form
    if form is None or first.transform or all(other.key == first.key for other in others):
        return []
    check_forms([form, FORMS[others[0].key].batch], keys)
    form = form if keys is None else form.select(keys)
    form = form.packing if packed else form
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
