"""A mapped queue's calls for tasks: leasing rows, filling their late fields, and ending leases."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rbserver.errors import WaitTimeout
from rbserver.log import log
from rbserver.table import _native, kernel_errors, taking
from rbserver.table.attachment import AT_ONCE, Attachment
from rbserver.table.plans import Arrays, Places
from rbserver.table.schema import Schema
from rbserver.table.taking import Request, Taken

if TYPE_CHECKING:
    from rbserver.table.coder import Coder

_RACES = 8  # For the same rows, before a pause.


class _Take:
    """One take's attempts, each of which gives its rows or a status to wait on."""

    def __init__(
        self, kernel: _native.Kernel, schema: Schema, task: str, request: Request, as_torch: bool
    ) -> None:
        self._schema, self.abandoned = schema, 0
        self._kernel, self._task, self._request, self._as_torch = kernel, task, request, as_torch
        self.chosen: _native.Chosen | None = None

    def attempt(self) -> Taken | int:
        request, kernel = self._request, self._kernel
        is_over, self.chosen = kernel.finished, None
        # A status that the end of the run does not turn into `Finished`.
        soon = _native.CONTENDED if is_over else _native.TOO_FEW
        for _ in range(_RACES):
            if request.world_size:
                if isinstance(
                    joined := kernel.join_round(request.task, request.rank, request.last), int
                ):
                    return joined
                shares, lease = joined
                if shares and shares != request.world_size:
                    raise kernel_errors.other_world(self._task, shares, request.world_size)
                if shares:
                    return self._read(lease) if lease else soon
            chosen = kernel.choose(
                request.task,
                request.places,
                request.where,
                request.group,
                request.size,
                request.rows // request.size,
                request.cost,
                request.budget,
                not request.world_size,
            )
            if isinstance(chosen, int):
                return chosen
            self.chosen, self.abandoned = chosen, self.abandoned | chosen.abandoned
            if not self._is_enough(chosen, bool(is_over)):
                if not (chosen.busy or is_over) and kernel.is_stuck(request.task, chosen.progress):
                    raise taking.stuck(self._task, chosen, self._schema, kernel.length())
                return soon if chosen.busy or chosen.unfilled else _native.TOO_FEW
            if isinstance(
                leased := kernel.lease(
                    request.task, self._shares(chosen), request.world_size > 0, request.lease_ms
                ),
                int,
            ):
                return leased
            if leased[0] and not request.world_size:
                return self._read(leased[0])
        return _native.CONTENDED

    def _is_enough(self, chosen: _native.Chosen, is_over: bool) -> bool:
        request, units = self._request, len(chosen.costs)
        if units < max(request.world_size, 1):
            if chosen.is_complete:
                raise taking.over_budget(request, chosen)
            return False
        is_last = is_over and not (chosen.busy or chosen.unfilled)
        return chosen.is_complete or units >= request.least_units or is_last

    def _shares(self, chosen: _native.Chosen) -> list[list[list[int]]]:
        size, ranks = self._request.size, self._request.world_size
        if not ranks:
            return [chosen.rows]
        return [
            [row for unit in share for row in chosen.rows[unit * size : (unit + 1) * size]]
            for share in taking.share_out(chosen.costs, ranks)
        ]

    def _read(self, lease: int) -> Taken | int:
        kernel, request = self._kernel, self._request
        try:
            if isinstance(ids := kernel.leased_rows(lease, request.group), int):
                return ids
            if isinstance(found := kernel.get(ids, request.places, self._as_torch), int):
                return found
            if len(ids) and found.info["valid"].all():
                return Taken(lease, ids, found.fields)
        except BaseException:
            kernel.end_lease(lease, _native.LEASE_RELEASED)
            raise
        kernel.end_lease(lease, _native.LEASE_RELEASED)  # A clear, or a filler that has stopped.
        return _native.CONTENDED


class TaskCalls(Attachment):
    """Implements `Leasing`."""

    _coders: "Callable[[Places | None], Coder] | None" = None  # If there is a heap.
    _abandoned = 0  # The late fields for lack of which its takes have dropped rows.

    def take(self, request: Request, as_torch: bool, wait: float) -> Taken:
        schema, task = self.schema(), self.header.tasks[request.task]
        assert schema
        take = _Take(self._kernel, schema, task, request, as_torch)

        def too_few(waited: float) -> WaitTimeout:
            return taking.too_few(
                task, take.chosen, schema, self._abandoned | take.abandoned, waited
            )

        try:
            taken = self._persist(take.attempt, wait, explain=None if wait == AT_ONCE else too_few)
        finally:
            if take.abandoned & ~self._abandoned:
                self._abandoned |= take.abandoned
                log.warning(taking.abandoned(schema, take.abandoned))
        assert taken is not None, "the kernel declined a request that Python had checked"
        return taken

    def fill(
        self, lease: int, row_ids: Any, places: Places, leaves: Arrays, raw_bits: bool, wait: float
    ) -> bool:
        if self._coders:
            leaves = self._coders(places).encode(leaves, raw_bits) or []

        def attempt() -> tuple[int] | int:
            result = self._kernel.fill(lease, row_ids, places, leaves, raw_bits)
            waits = result == _native.HEAP_FULL and self._kernel.finished  # The run drains still.
            return _native.CONTENDED if waits else result

        def no_room(waited: float) -> WaitTimeout:
            schema = self.schema()
            assert schema
            return taking.no_room_to_fill(schema, places, waited)

        return self._persist(attempt, wait, writing=True, explain=no_room) is not None

    def unfinished(self) -> bytes:
        return self._persist(self._kernel.unfinished, 0) or b""

    def end_lease(self, lease: int, how: int) -> int:
        ended = self._persist(lambda: self._kernel.end_lease(lease, how), 0)
        assert ended is not None, "the kernel declined a request that Python had checked"
        return ended[0]
