"""Getting batches onto a device, and keeping calls out of CUDA graphs."""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Container, Iterator
from typing import Any

from rbclient._rows import arrays
from rbserver.errors import ArgumentError
from rbserver.values import show

_RELAXED_CAPTURE = 2


def resolved(device: object) -> str | None:
    """A device's full name, or None for the CPU."""
    if device is None:
        return None
    torch = arrays.torch()
    try:
        found = torch.device(device)
        return None if found.type == "cpu" else str(torch.empty(0, device=found).device)
    except (
        RuntimeError,
        TypeError,
        ValueError,
        OverflowError,
        AssertionError,
        ImportError,
    ) as error:
        why = str(error).strip().splitlines()[0][:200].rstrip(".")
        raise ArgumentError(f"device={show(device)} cannot be used: {why}. Name another.") from None


def capture_guard() -> Callable[[], None] | None:
    """What refuses a call during a CUDA graph's capture; None where there can be none."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.backends.cuda.is_built():
        return None

    def guard() -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise ArgumentError(
                "A ReplayBuffer was called while a CUDA graph was being captured, and each replay "
                "would skip the call and reuse one batch. Call rb.sample(out=batch) before each "
                'replay, outside the graph, or use torch.compile(mode="reduce-overhead"), or a '
                "ReplayBuffer(..., resident=True), which can be captured."
            )

    return guard


def capture_mode_call(torch: Any) -> tuple[str, str]:
    """The library and the function that set a thread's mode. ROCm's devices are "cuda" too."""
    if torch.version.hip:  # The lookup goes on into whichever runtime torch is linked to.
        library = os.path.join(os.path.dirname(torch.__file__), "lib", "libtorch_hip.so")
        return library, "hipThreadExchangeStreamCaptureMode"
    return "libcuda.so.1", "cuThreadExchangeStreamCaptureMode"


class DeviceCopier:
    """Copies to one device. Torch's allocator reuses a pinned buffer once its copy has ended."""

    def __init__(self, device: str) -> None:
        self._torch = arrays.torch()
        self._device = self._torch.device(device)
        self.pins = self._device.type == "cuda"
        self._thread = threading.local()
        self._side: Any = None

    def staging(self, specs: list[tuple[tuple[int, ...], Any]]) -> list[Any]:
        empty = self._torch.empty
        return [empty(shape, dtype=dtype, device="cpu", pin_memory=True) for shape, dtype in specs]

    def send(self, tensors: list[Any], kept: Container[int]) -> list[Any]:
        """All but those at the places `kept`."""
        return [
            tensor if place in kept else tensor.to(self._device, non_blocking=self.pins)
            for place, tensor in enumerate(tensors)
        ]

    @contextlib.contextmanager
    def aside(self) -> Iterator[Any]:
        """Work on a side stream. Yields the event that marks its end, or None."""
        if not self.pins:
            yield None
            return
        cuda = self._torch.cuda
        if not vars(self._thread):
            # Otherwise this thread's allocations would break a capture in another.
            library, name = capture_mode_call(self._torch)
            exchange = getattr(ctypes.CDLL(library), name)
            self._thread.mode = exchange(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))
            cuda.set_device(self._device)
        self._side = self._side or cuda.Stream(self._device, priority=-1)
        done = cuda.Event()
        with cuda.stream(self._side):
            yield done
            done.record()

    def receive(self, tensors: list[Any], done: Any) -> None:
        """Make the caller's stream wait for tensors from `aside`, and keep their memory for it."""
        stream = self._torch.cuda.current_stream(self._device)
        stream.wait_event(done)
        for tensor in tensors:
            if tensor.is_cuda:
                tensor.record_stream(stream)
