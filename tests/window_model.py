"""The obvious way to keep streams and cut windows from them."""

from dataclasses import dataclass


@dataclass
class Row:
    id: int
    done: bool
    stream: list
    step: int


CUT = "cut"


class Model:
    def __init__(self, capacity):
        self.capacity = capacity
        self.rows = []
        self.streams = {}

    def write(self, key, done):
        stream = self.streams.setdefault(key, [])
        stream.append(Row(len(self.rows), done, stream, len(stream)))
        self.rows.append(stream[-1])
        return stream[-1].id

    def cut(self, key):
        self.streams.pop(key, []).append(CUT)

    @property
    def stored(self):
        return self.rows[-self.capacity :]

    def episode(self, row):
        """The ids of the stored part of a row's episode, and whether that is known to be whole."""
        oldest, stream = self.stored[0].id, row.stream
        first = last = row.step
        while first > 0 and stream[first - 1].id >= oldest and not stream[first - 1].done:
            first -= 1
        while not stream[last].done and last + 1 < len(stream) and stream[last + 1] is not CUT:
            last += 1
        starts = first == 0 or stream[first - 1].id >= oldest
        ends = stream[last].done or last + 1 < len(stream)
        return [step.id for step in stream[first : last + 1]], starts and ends

    def slice_at(self, row, length, pad, slide):
        """The ids of the slice that a draw of this row gives, or None."""
        ids, whole = self.episode(row)
        at = ids.index(row.id)
        if at + length <= len(ids) or pad == "tail":
            return ids[at : at + length]
        if len(ids) >= length:
            return ids[-length:] if slide else None
        return ids if pad == "short" and whole and (slide or at == 0) else None

    def around(self, row, offsets, edge):
        """The id at each offset from a row, with None for padding, and which are real."""
        ids, _ = self.episode(row)
        places = [ids.index(row.id) + offset for offset in offsets]
        real = [0 <= place < len(ids) for place in places]
        nearest = [ids[min(max(place, 0), len(ids) - 1)] for place in places]
        return [
            own if edge or is_real else None for own, is_real in zip(nearest, real, strict=True)
        ], real
