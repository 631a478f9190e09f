"""Dividing a batch among several handles."""

import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from rbclient._handle import tokens
from rbclient._handle.handle import Handle
from rbclient._rows import arrays
from rbclient._rows import shares as sharing
from rbclient._rows.forms import Form
from rbclient._rows.joining import check_forms
from rbclient.options import Timeout
from rbserver import values
from rbserver.errors import ArgumentError, Empty, WaitTimeout
from rbserver.table import _native
from rbserver.table.info import LABELS, Info
from rbserver.table.plans import named

T = TypeVar("T")

_LONGEST_PAUSE_S = 0.05
_WEIGHT = Info("priority_weight", "float32")


def _ends(shares: Sequence[float]) -> tuple[int, ...]:
    totals = list(itertools.accumulate(shares))
    return tuple(round(total / totals[-1] * sharing.WHOLE) for total in totals)


class Mixer:
    """To the ops it is a handle and its reader, so a graph knows nothing of the shares."""

    direct = False

    def __init__(self, handles: Sequence[Handle], batch_size: int | None, skips: bool) -> None:
        self.handles, self.batch_size, self._skips = handles, batch_size, skips
        self.device = handles[0].device
        self.weighs = any(handle.table.header.priorities for handle in handles)
        #: The info that a server of the first release does not give.
        self.lacking = () if all(own.table.header.revision for own in handles) else ("steps",)
        self.key = self.batch_key = ""
        self.token: Any = None
        self._forms: dict[tuple[str, str], tuple[Form, tuple[int, ...]]] = {}
        tokens.register(self)

    @property
    def reader(self) -> "Mixer":
        return self

    def set_shares(self, given: Sequence[object]) -> None:
        shares = [values.real("A share", share, 1e18) for share in given]
        if not any(shares):
            raise ArgumentError("Every share is 0. Give a member more.")
        self.shares, self.ends = tuple(share / sum(shares) for share in shares), _ends(shares)

    def checked_batch_size(self, given: object) -> int:
        if (count := self.batch_size if given is None else given) is None:
            raise ArgumentError("No batch size is set. Pass one, or give the Mix batch_size=.")
        return values.whole("batch_size", count, 1)

    def parts(
        self,
        count: int,
        timeout: Timeout,
        draw: Callable[[int, int, Timeout], T],
        join: Callable[[list[tuple[int, T]]], Any],
    ) -> Any:
        """`draw(member, rows, timeout)` gives a part. If anything raises, no pass has moved on."""
        first = self.handles[0].reader
        number = first.mixed
        first.mixed += self._skips or sum(sharing.most(self.ends, count)) > count
        with contextlib.ExitStack() as on_error:
            on_error.callback(setattr, first, "mixed", number)
            parts: list[tuple[int, T]] = []

            def take(source: int, rows: int, timeout: Timeout) -> None:
                undo = self.handles[source].reader.undoing(self.handles[source])
                parts.append((source, draw(source, rows, timeout)))
                on_error.callback(undo)

            if self._skips:
                self._take_what_there_is(count, number, timeout, take)
            else:
                for source, rows in enumerate(sharing.counts(self.ends, count, number)):
                    if rows:
                        take(source, rows, timeout)
            result = join(sorted(parts, key=lambda part: part[0]))
            on_error.pop_all()
        return result

    def _pauses(self, timeout: Timeout) -> Any:
        """Yields before each try, until the longest of the members' timeouts."""
        deadline = time.monotonic() + max(handle.read_wait(timeout) for handle in self.handles)
        for tries in itertools.count(1):
            yield
            if (left := deadline - time.monotonic()) <= 0:
                return
            time.sleep(min(0.001 * tries, _LONGEST_PAUSE_S, left))

    def _take_what_there_is(
        self, left: int, number: int, timeout: Timeout, take: Callable[[int, int, Timeout], None]
    ) -> None:
        for _ in self._pauses(timeout):
            shares = list(self.shares)
            while left and any(shares):
                for source, rows in enumerate(sharing.counts(_ends(shares), left, number)):
                    try:
                        if rows:
                            _take_or_wait(take, source, rows, timeout)
                        left -= rows
                    except Empty as error:
                        shares[source], refusal = 0.0, error
            if not left:
                return
        raise Empty(f"No member of the Mix has rows to give. One says: {refusal}")

    def wait_for_form(self, timeout: Timeout) -> None:
        """The first member that has a share and a schema gives the batch its form."""
        drawn = [handle for handle, share in zip(self.handles, self.shares, strict=True) if share]
        for _ in self._pauses(timeout) if self._skips and not self.key else ():
            if any(handle.find_form() for handle in drawn):
                break
        if not self.key:
            lead = next((own for own in drawn if self._skips and own.form), drawn[0])
            own = lead.wait_for_form(0 if self._skips else timeout).batch
            more = [
                info
                for info in own.info[len(LABELS) :]
                if info.name not in (_WEIGHT.name, *self.lacking)
            ]
            info = (*LABELS, *[_WEIGHT] * self.weighs, *more, Info("source", "int64"))
            self._lead = own
            self.form = Form(own.schema, own.output, own.window_shape, info, own.device)
            self.key = self.batch_key = self.form.key

    def _form_of(self, member: Form, form: Form) -> tuple[Form, tuple[int, ...]]:
        """The member's part of that batch, and where each of the batch's fields is in it."""
        if (member.key, form.key) not in self._forms:
            check_forms([self._lead, member], form.keys)
            own = member if form.keys is None else member.select(form.keys)
            own = own.packing if form.packed else own
            self._forms[member.key, form.key] = own, own.schema.places_of(form.schema.paths)
        return self._forms[member.key, form.key]

    def sample(
        self, _: object, form: Form, count: int, want_info: bool, timeout: Timeout
    ) -> _native.Sampled:
        return self.sample_where(self, form, count, want_info, timeout, {})

    def sample_where(
        self, _: object, form: Form, count: int, want_info: bool, timeout: Timeout, where: Any
    ) -> _native.Sampled:
        torch = arrays.torch()

        def draw(source: int, rows: int, timeout: Timeout) -> list[Any]:
            handle = self.handles[source]
            own, places = self._form_of(handle.wait_for_form(timeout).batch, form)
            fields, info, _ = handle.reader.sample_where(
                handle, own, rows, want_info, timeout, where
            )
            fields = own.widened(fields)
            if want_info:
                like = torch.as_tensor(info["row_id"], device=self.device or "cpu")
                info.setdefault(_WEIGHT.name, like.new_ones(rows, dtype=torch.float32))
                info["source"] = like.new_full((rows,), source)
            found = *(fields[p] for p in places), *(info[k] for k in form.info_keys if want_info)
            return [own if arrays.is_tensor(own) else torch.from_numpy(own) for own in found]

        def join(parts: list[tuple[int, list[Any]]]) -> _native.Sampled:
            dtypes = [own.dtype for own in form.schema.fields] + [own.dtype for own in form.info]
            columns = zip(*(part for _, part in parts), strict=True)
            joined = [
                torch.cat([own.to(getattr(torch, dtype)) for own in column])
                for column, dtype in zip(columns, dtypes, strict=False)
            ]
            return named(joined, form.info_keys if want_info else (), count)

        return self.parts(count, timeout, draw, join)  # type: ignore[no-any-return]


def _take_or_wait(
    take: Callable[[int, int, Timeout], None], source: int, rows: int, timeout: Timeout
) -> None:
    """A member that has rows but is held back by flow control is waited for, and not skipped."""
    try:
        take(source, rows, 0)
    except Empty:
        raise
    except WaitTimeout:
        take(source, rows, timeout)
