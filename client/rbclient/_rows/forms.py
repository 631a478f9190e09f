"""The form in which a handle returns rows: which arrays, in which containers."""

import functools
import hashlib
import math
import sys
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from rbclient._rows import arrays, scaling
from rbserver.errors import ArgumentError
from rbserver.table import _native, system, text
from rbserver.table.dtypes import in_numpy
from rbserver.table.fields import Ragged, Text, field_bytes
from rbserver.table.filters import Filters
from rbserver.table.info import Info
from rbserver.table.plans import Arrays, Places
from rbserver.table.schema import Outline, Path, Schema, label
from rbserver.values import show

OUTPUTS = (None, "torch", "tensordict", "numpy")
_SHARED_BYTES = 1 << 20  # The kernels use one thread for less.

#: Every form that this process has seen, by its key.
FORMS: dict[str, "Form"] = {}


class Form:
    """Everything about a sample but its batch size and values. Equal forms have equal keys.

    One that has only some of the fields of the form `whole` knows their `places` in it. A table's
    form is of single rows, and has that of a handle's samples as its `batch`.
    """

    def __init__(
        self,
        schema: Schema,
        output: str | None,
        window_shape: tuple[int, ...] = (),
        info: tuple[Info, ...] = (),
        device: str | None = None,
        whole: "Form | None" = None,
        batch: "Form | None" = None,
        packed: bool = False,
    ) -> None:
        self.schema = schema
        self.output = output or ("tensordict" if schema.tensordict else "torch")
        self.window_shape = window_shape
        self.info, self.info_keys = info, tuple(own.name for own in info)
        self.device = device
        self.field_count = len(schema.fields)
        self.places = whole.schema.places_of(schema.paths) if whole else None
        self.draw_bytes = draw_bytes = math.prod(window_shape) * (schema.row_bytes + 32)
        ragged = [path for path, entry in schema.varying.items() if not entry.holds_strings]
        #: The places of the ragged values that lie end to end.
        self.packed = schema.places_of((*path, "values") for path in ragged if packed)
        self.smallest_shared = _SHARED_BYTES // draw_bytes
        texts = [path for path, entry in schema.varying.items() if entry.holds_strings]
        #: Where the bytes of each text are; its lengths come next. Both stay on the host.
        self.texts = schema.places_of((*path, "bytes") for path in texts)
        self._text_types = [
            own.item_type for own in schema.varying.values() if isinstance(own, Text)
        ]
        for place in (*self.packed, *self.texts):  # Which may be far below their bound.
            if schema.varying[schema.paths[place][:-1]].in_heap:
                draw_bytes -= math.prod(window_shape) * field_bytes(schema.fields[place])
        self.largest_batch = system.total_memory() // draw_bytes
        self.on_host = {place + part for place in self.texts for part in (0, 1)}
        self._decoded_outline = schema.outline_with_parts(schema.varying.keys() - texts)
        self.scales = schema.scales
        self._is_plain = not (texts or self.scales or self.packed)
        self.filters = Filters(schema)
        self.keys = list(schema.entries) if whole else None  # That select it.
        self.readable = False  # Until it is checked.
        self._builders: tuple[Callable[..., Any], Callable[..., Any] | None] | None = None
        self._selections: dict[tuple[Any, ...], Form] = {}
        shape = schema.row_outline, schema.entries, self.output, window_shape, info, device
        identity = repr(
            (shape, schema.steps, whole and whole.key, batch and batch.key, self.packed)
        )
        self.key: str = hashlib.blake2b(identity.encode(), digest_size=10).hexdigest()
        self.whole_key: str = whole.key if whole else self.key
        self.batch, self._whole = batch or self, whole
        FORMS.setdefault(self.key, self)

    def select(self, keys: Any) -> "Form":
        """The form of `sample(keys=keys)`."""
        try:
            if type(keys) is list:
                return self._selections[tuple(keys)]
        except (KeyError, TypeError):
            pass
        if not isinstance(keys, list) or not keys:
            raise ArgumentError(
                f'keys must be a list such as ["obs", ("next", "obs")], not {show(keys)}.'
            )
        kept = {path for key in keys for path in entries_under(self.schema, "keys", key)}
        form = Form(
            self.schema.only(kept),
            self.output,
            self.window_shape,
            self.info,
            self.device,
            self,
        )
        return self._selections.setdefault(tuple(keys), form)

    @functools.cached_property
    def packing(self) -> "Form":
        """The form of `sample(packed=True)`."""
        options = self.output, self.window_shape, self.info, self.device
        form = Form(self.schema, *options, self._whole or self, packed=True)
        form.places = self.places
        return form

    def widened(self, fields: Arrays) -> Arrays:
        """With text at its full bound, though a batch from the heap has only what it needs."""
        fields = list(fields)
        for place in self.texts:
            own, width = np.asarray(fields[place]), self.schema.fields[place].shape[-1]
            if own.shape[-1] < width:
                wide = np.zeros((*own.shape[:-1], width), np.uint8)
                wide[..., : own.shape[-1]] = own
                fields[place] = wide if own is fields[place] else arrays.to_tensor(wide)
        return fields

    def specs(self, count: int) -> list[tuple[tuple[int, ...], Any]]:
        """The shape and dtype of each field of a batch. Packed values count as none."""
        lead = (count, *self.window_shape)
        dtype = np.dtype if self.output == "numpy" else vars(arrays.torch()).get
        return [
            (
                (0, *self.ragged_at(n).shape) if n in self.packed else lead + field.shape,
                dtype(field.dtype),
            )
            for n, field in enumerate(self.schema.fields)
        ]

    def ragged_at(self, place: int) -> Ragged:
        return cast(Ragged, self.schema.varying[self.schema.paths[place][:-1]])

    def check_readable(self) -> None:
        if self.readable:
            return
        if self.output == "tensordict" and not fits_tensordict(self.schema.outline):
            raise ArgumentError(
                'output="tensordict" needs rows that are dicts with str keys, all the way down. '
                'Use output="torch".'
            )
        for path, field in self.schema.by_path.items():
            if self.output == "numpy" and not in_numpy(field.dtype):
                raise ArgumentError(
                    f'NumPy has no {field.dtype}, the dtype of {label(path)}. Use output="torch".'
                )
        if self.output == "tensordict":
            arrays.require("tensordict", 'pass output="torch"')
        self.readable = True

    def _make_builders(self) -> tuple[Callable[..., Any], Callable[..., Any] | None]:
        self.check_readable()
        wrap = _tensordict_maker() if self.output == "tensordict" else None
        self._builders = _native.Structure(self._decoded_outline).build, wrap
        return self._builders

    def build(self, leaves: Arrays, axes: int) -> Any:
        """A tree of these arrays, which have so many batch axes."""
        build, wrap = self._builders or self._make_builders()
        shape = wrap and leaves[0].shape[: 0 if self.packed else axes]
        leaves = scaling.restored(leaves, self.scales) if self.scales else leaves
        return build(self._decode(leaves) if self.texts else leaves, wrap, shape)

    def builder(self, device: Any) -> tuple[Callable[..., Any], Callable[..., Any] | None] | None:
        """`build(leaves, wrap, batch size)`, and a `wrap` whose TensorDicts name that device; or
        None if the leaves need more than their containers."""
        build, wrap = self._builders or self._make_builders()
        return (build, wrap and _tensordict_maker(device)) if self._is_plain else None

    def _decode(self, leaves: Arrays) -> Arrays:
        leaves = list(leaves)
        for place, kind in zip(self.texts[::-1], self._text_types[::-1], strict=True):
            strings = text.decode(np.asarray(leaves[place]), np.asarray(leaves[place + 1]), kind)
            if self.output == "tensordict":
                strings = _non_tensor(strings, leaves[place + 1].shape)
            leaves[place : place + 2] = [strings]
        return leaves

    def assemble(self, fields: Arrays, count: int | None = None) -> Any:
        """A sample's fields, as the caller gets them. A known `count` saves reading their shape."""
        if count is None or not self._is_plain:
            return self.build(fields, 1 + len(self.window_shape))
        build, wrap = self._builders or self._make_builders()
        return build(fields, wrap, wrap and _batch_size(count, self.window_shape))

    def to_tensors(self, results: Arrays, places: Places | None = None) -> Arrays:
        """For a torch too old for the kernels to make tensors. The fields come first."""
        dtypes = [self.schema.fields[place].dtype for place in places or range(self.field_count)]
        return [
            arrays.to_tensor(array, dtypes[place] if place < len(dtypes) else None)
            if isinstance(array, np.ndarray)
            else array
            for place, array in enumerate(results)
        ]


def end_to_end(values: Any, lengths: Any) -> Any:
    """Padded rows, as `packed=True` gives them."""
    width = values.shape[lengths.ndim]
    if isinstance(values, np.ndarray):
        return values[np.arange(width) < lengths[..., None]]
    steps = arrays.torch().arange(width, device=values.device)
    return values[steps < lengths.to(values.device)[..., None]]


def with_masks(info: Any, masks: tuple[tuple[Any, int, int], ...]) -> Any:
    """The info, with its mask cut into one for each key. torch.compile traces this."""
    return {**info, "mask": {key: info["mask"][:, first:end] for key, first, end in masks}}


def entries_under(schema: Schema, argument: str, key: object) -> list[Path]:
    """The entry of that key, or every one nested under it. A tuple is one nested key."""
    prefix = key if isinstance(key, tuple) else (key,)
    plain = all(type(part) in (str, int) for part in prefix)
    if plain and (found := schema.by_prefix.get(prefix)):
        return found
    raise ArgumentError(
        f"{argument} has {show(key)}, which names no field. The table has {schema.known()}."
    )


@functools.lru_cache(64)
def _batch_size(count: int, window_shape: tuple[int, ...]) -> Any:
    return arrays.torch().Size((count, *window_shape))


@functools.cache
def _tensordict_maker(device: Any = None) -> Callable[[dict[str, Any], object], Any]:
    """From a dict that fits and its batch size. Even the unchecked constructor takes a sixth of a
    small sample, so where that only sets a few constants beside the two, they are copied."""
    kind = sys.modules["tensordict"].TensorDict
    unchecked = functools.partial(kind._new_unsafe, nested=False, device=device)
    constants = dict(vars(unchecked({}, arrays.torch().Size())))
    own = type(constants.pop("_tensordict", None)), constants.pop("_batch_size", None)
    if own != (dict, ()) or not all(
        isinstance(c, bool | None) or c is device for c in constants.values()
    ):
        return unchecked

    def make(source: dict[str, Any], batch_size: object) -> Any:
        made = object.__new__(kind)
        made.__dict__ = dict(constants, _tensordict=source, _batch_size=batch_size)
        return made

    return make


def _non_tensor(strings: Any, shape: Any) -> Any:
    library = sys.modules["tensordict"]
    if not shape or 0 in shape:
        return library.NonTensorData("" if shape else strings, batch_size=shape)
    return library.NonTensorStack(*[_non_tensor(item, shape[1:]) for item in strings])


def fits_tensordict(outline: Outline) -> bool:
    if outline is None or outline[0] != "dict" or any(type(key) is not str for key in outline[1]):
        return False
    return all(child is None or fits_tensordict(child) for child in outline[2])
