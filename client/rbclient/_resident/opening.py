"""Making a resident table or a mirror, or refusing by name what it cannot do."""

from typing import Any

from rbclient._handle.handle import Handle
from rbclient._resident import samplers, windows
from rbclient._resident.checks import MIRROR, not_resident
from rbclient._resident.handle import ResidentHandle
from rbclient._resident.mirror import Mirror
from rbclient._resident.table import ResidentTable
from rbclient._rows import devices
from rbclient.options import Options
from rbclient.windows import Slice
from rbserver.errors import ArgumentError
from rbserver.table.header import Header
from rbserver.table.mapped import MappedTable
from rbserver.table.settings import Settings

_MAX_CAPACITY = 2**31 - 64  # Slots are sorted as int32.


def _device_of(options: Options) -> str:
    return devices.resolved(options.device) or "cpu"


def _check(options: Options) -> None:
    if options.picker().kernel_name not in samplers.KINDS:
        raise not_resident(f"sampler {type(options.sampler).__name__}", MIRROR)
    if options.around.plan_type.kernel_name not in windows.KINDS:
        raise not_resident(type(options.window).__name__, MIRROR)
    if isinstance(options.window, Slice) and options.window.weight == "episode":
        raise not_resident('weight="episode"', MIRROR)
    if options.prefetch:
        raise not_resident("prefetch", "Leave it out: its samples never wait for the device")


def open_table(settings: Settings, path: object, options: Options) -> Handle:
    _check(options)
    if path is not None:
        raise not_resident("path", "Save it with dumps(), or mirror a served table")
    if settings.on_full:
        raise not_resident('kind="queue"')
    if settings.keep:
        raise not_resident("keep", MIRROR)
    if settings.lazy:
        raise not_resident('reserve="lazy"')
    if settings.frames:
        raise not_resident("frames")
    if settings.capacity > _MAX_CAPACITY:
        raise not_resident(f"capacity above {_MAX_CAPACITY:,}", "Lower it")
    return ResidentHandle(ResidentTable(Header.of(settings), _device_of(options)), options)


def open_handle(table: Any, options: Options, served: bool, beside: Any) -> Handle:
    """On a table that exists, which the handle `beside` may have too."""
    device = _device_of(options)
    if beside and beside.resident:
        if not options.resident or device != table.device:
            raise ArgumentError(
                f"This resident table gives and takes only tensors on {table.device!r}, which a "
                "view, record() or import_rows() cannot change. Fill a table in host memory, and "
                "move its rows with dumps() and loads()."
            )
        _check(options)
        return ResidentHandle(table, options)
    if not isinstance(table, MappedTable):
        raise ArgumentError(
            "resident=True mirrors a table's shared memory, so it works neither over TCP nor on "
            "shards. Connect to one server by its name or directory, or leave it out."
        )
    if table.header.on_full:
        raise ArgumentError(
            "A queue hands each row out once, so a mirror would save no copy. Leave out "
            "resident=True, and keep device=."
        )
    known = beside and beside.reader.mirror
    mirror = known if known and known.device == device else Mirror(table, device)
    return Handle(table, options, served=served, mirror=mirror)
