"""The form in which a handle returns rows: which arrays, in which containers."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from rbclient import arrays
from rbserver.errors import ArgumentError
from rbserver.table.dtypes import in_numpy
from rbserver.table.interface import Arrays
from rbserver.table.schema import Outline, Schema, label

OUTPUTS = (None, "torch", "tensordict", "numpy")

#: Every form that this process has seen, by its key.
FORMS: dict[str, "Form"] = {}


class Form:
    """Everything about a sample but its batch size and values. Equal forms have equal keys."""

    def __init__(
        self,
        schema: Schema,
        output: str | None,
        window_shape: tuple[int, ...],
        info: tuple[str, ...],
        device: str | None,
    ) -> None:
        self.schema = schema
        self.output = output or ("tensordict" if schema.tensordict else "torch")
        self.window_shape = window_shape
        self.info_keys = info
        self.device = device or "cpu"
        self.field_count = len(schema.fields)
        identity = repr((schema.outline, schema.fields, self.output, window_shape, info, device))
        self.key = hashlib.blake2b(identity.encode(), digest_size=10).hexdigest()
        FORMS.setdefault(self.key, self)

    def specs(self, count: int) -> list[tuple[tuple[int, ...], Any]]:
        """The shape and dtype of each field of a batch."""
        lead = (count, *self.window_shape)
        dtype = np.dtype if self.output == "numpy" else vars(arrays.torch()).get
        return [(lead + field.shape, dtype(field.dtype)) for field in self.schema.fields]

    def check_readable(self) -> None:
        if self.output == "tensordict" and not _only_dicts(self.schema.outline, root=True):
            raise ArgumentError(
                'output="tensordict" needs rows that are dicts with str keys, all the way down. '
                'Use output="torch".'
            )
        for path, field in self.schema.by_path.items():
            if self.output == "numpy" and not in_numpy(field.dtype):
                raise ArgumentError(
                    f'NumPy has no {field.dtype}, the dtype of {label(path)}. Use output="torch".'
                )

    def builder(self) -> Callable[[Arrays, int], Any]:
        """A function from arrays, and how many batch axes they have, to a tree of them."""
        self.check_readable()
        build = self.schema.structure.build
        if self.output != "tensordict":
            return lambda leaves, _: build(leaves, None, None)
        make = arrays.require("tensordict", 'pass output="torch"').TensorDict._new_unsafe

        def wrap(source: dict[str, Any], shape: object) -> Any:
            return make(source, shape, nested=False)

        return lambda leaves, axes: build(leaves, wrap, leaves[0].shape[:axes])

    def to_tensors(self, results: Arrays) -> Arrays:
        """For a torch too old for the kernels to make tensors. The fields come first."""
        dtypes = [field.dtype for field in self.schema.fields]
        return [
            arrays.to_tensor(array, dtypes[place] if place < len(dtypes) else None)
            for place, array in enumerate(results)
        ]


def _only_dicts(outline: Outline, root: bool = False) -> bool:
    if outline is None:
        return not root
    kind, keys, children = outline
    return kind == "dict" and all(type(k) is str for k in keys) and all(map(_only_dicts, children))
