"""Parquet exports, and other programs' Parquet files."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_datasets import chunk_bytes, once, pairs, table  # noqa: F401

from helpers import ROOT
from rbclient import Bytes, Compressed, Field, FormatError, Ragged, ReplayBuffer, Text
from rbclient.integrations.files import export_rows, import_rows

T = np.arange(6)
SCHEMA = {
    "t": Field((), "int64"),
    "obs": {"image": Field((2, 3), "uint8"), "x": Field((2, 1), "float16")},
    "wave": Field((), "complex64"),
    "big": Field((), "uint64"),
    "flags": Field(2, "bool"),
    "none": Field((2, 0)),
    "task": Text(300),
    "odd": Text(4),
    "points": Ragged(5, "float32", (2,), pad=-1),
}


def sample():
    """Two envs of three steps."""
    rb = ReplayBuffer(6, schema=SCHEMA, layout="time", output="numpy")
    for t in T.tolist():
        row = {
            "t": t,
            "obs": {"image": np.arange(6).reshape(2, 3) + t, "x": np.array([[t], [0.5]])},
            "wave": t + 1j,
            "big": np.uint64(2**64 - 1 - t),
            "flags": np.array([t % 2 == 0, True]),
            "none": np.zeros((2, 0)),
            "task": "é\0" * 20 * t,
            "odd": "\ud800" * (t == 5),
            "points": np.full((t, 2), t),
        }
        rb.add(row, streams=[t // 3])
    return rb


def test_an_export_is_plain_parquet_and_comes_back_the_same(tmp_path):
    rb, path = sample(), tmp_path / "rows.parquet"
    assert [export_rows(rb, path) for _ in range(2)] == [6, 6]
    assert pq.read_table(path).drop_columns("obs/x").to_pylist()[4] == {
        "t": 4,
        "obs/image": bytes(range(4, 10)),
        "wave": [4, 1],
        "big": 2**64 - 5,
        "flags": [True, True],
        "none": [[], []],
        "task": "é\0" * 80,
        "odd": b"",
        "points": [[4, 4]] * 4,
        "__rbserver__/stream": 1,
        "__rbserver__/step": 1,
    }
    for source in path, ROOT / "tests/fixtures/format-1/exports/rows.parquet":
        copy = table(end_key=None)
        assert import_rows(copy, source) == 6
        assert copy.schema == SCHEMA
        np.testing.assert_equal(copy[:], rb[:])
        assert pairs(copy, lambda batch: batch["t"]) == [[0, 1], [1, 2], [3, 4], [4, 5]]


def test_rows_filtered_out_of_an_export_cut_its_streams(tmp_path):
    export_rows(sample(), path := tmp_path / "rows.parquet")
    pq.write_table(pq.read_table(path).take([0, 2, 3, 4]), path)
    copy = table(end_key=None)
    assert import_rows(copy, path) == 4
    assert pairs(copy, lambda batch: batch["t"]) == [[3, 4]]


@once
def test_fields_of_the_heap_are_exported_as_their_values(tmp_path):
    schema = {"png": Bytes(1000, mean=10), "obs": Compressed((16, 16)), "said": Text(999, mean=9)}
    rows = {"png": [b"one", b""], "obs": np.ones((2, 16, 16), "u1"), "said": ["a", "é"]}
    (rb := ReplayBuffer(6, schema=schema)).extend(rows)
    export_rows(rb, path := tmp_path / "rows.parquet")
    assert pq.read_table(path).to_pydict() == rows | {"obs": [b"\1" * 256] * 2}
    import_rows(copy := ReplayBuffer(6, output="numpy"), path)
    assert copy.schema == schema
    np.testing.assert_equal(copy[:], rows)


@once
def test_rows_without_streams_get_none(tmp_path):
    rb = ReplayBuffer(6)
    rb.extend(T)
    export_rows(rb, tmp_path / "rows", "parquet")
    assert pq.read_table(tmp_path / "rows").to_pydict() == {"row": T.tolist()}
    import_rows(copy := ReplayBuffer(6), tmp_path / "rows")
    assert copy[:].tolist() == T.tolist()


@once
def test_a_newer_or_damaged_export_is_refused(tmp_path):
    rb, path = ReplayBuffer(6), tmp_path / "rows.parquet"
    rb.extend({"t": T})
    export_rows(rb, path)
    whole, rows = bytearray(path.read_bytes()), pq.read_table(path)
    whole[4 + pq.read_metadata(path).row_group(0).column(0).total_compressed_size - 3] ^= 1
    path.write_bytes(whole)
    with pytest.raises(FormatError, match="damaged"):
        import_rows(copy := ReplayBuffer(6), path)
    manifest = json.loads(rows.schema.metadata[b"__rbserver__"]) | {"version": 2}
    pq.write_table(rows.replace_schema_metadata({"__rbserver__": json.dumps(manifest)}), path)
    with pytest.raises(FormatError, match=r"version 2.*Upgrade"):
        import_rows(copy, path)
    assert len(copy) == 0


def test_another_programs_columns_are_read_as_arrays(tmp_path):
    said = ["a", "b" * 300] * 3
    columns = {
        "obs": [{"x": [[t, -t]], "said": text} for t, text in zip(T.tolist(), said, strict=True)],
        "kind": pa.array(list("ababab")).dictionary_encode(),
        "episode_index": T // 3,
        "gaps": [1, None] * 3,
        "uneven": [[1], [1, 2]] * 3,
        "raw": [b"x"] * 6,
    }
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet", row_group_size=4)
    for name, words in {"gaps": "missing", "uneven": "differ", "raw": "holds binary"}.items():
        with pytest.raises(FormatError, match=f"{words}.*keys="):
            import_rows(rb := table(end_key=None), path, keys=[name])
        assert len(rb) == 0
    assert import_rows(rb, path, keys=["obs", "kind"]) == 6
    x = np.stack([T, -T], 1)[:, None]
    np.testing.assert_equal(rb[:], {"obs": {"x": x, "said": said}, "kind": list("ababab")})
    assert pairs(rb, lambda batch: batch["obs"]["x"][..., 0, 0]) == [[0, 1], [1, 2], [3, 4], [4, 5]]
    with pytest.raises(FormatError, match="no earlier export"):
        export_rows(rb, path)
