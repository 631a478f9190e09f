"""Defaults, scales, frames of several channels, and several tables from Python."""

import pytest
import torch

import rbserver
from rbclient import (
    ArgumentError,
    Best,
    Field,
    Frames,
    ReplayBuffer,
    SchemaError,
    WithoutReplacement,
    connect,
)
from rbclient.integrations.files import export_rows, import_rows

SCHEMA = {
    "image": Field((2,), "uint8", scale=1 / 255, default=1.0),
    "info": {"human": Field((), "bool", default=False), "bonus": Field(2, default=torch.nan)},
    "t": Field((), "int64"),
}
IMAGES = torch.arange(256).view(128, 2) / 255


@pytest.mark.resident
def test_a_write_that_lacks_a_field_stores_its_default(make, compiler):
    rb, t = make(9, schema=SCHEMA), torch.arange(2)
    rb.add({"t": 7, "info": {"human": True}})
    rb.extend([{"t": 8}, {"t": 9, "image": IMAGES[0]}])
    compiler(rb.extend, "eager")({"t": t})
    rows = rb[:]
    assert (
        rows["info"]["human"].tolist() == [True] + [False] * 4
        and rows["info"]["bonus"].isnan().all()
    )
    assert (rows["t"].tolist(), rows["image"][:, 0].tolist()) == ([7, 8, 9, 0, 1], [1, 1, 0, 1, 1])
    with pytest.raises(SchemaError, match="lacks field 't'"):
        rb.add({"image": IMAGES[0]})


@pytest.mark.resident
def test_scaled_floats_are_stored_as_bytes_and_come_back_the_same(make, compiler):
    sampler, schema = WithoutReplacement(shuffle=False), {"image": Field(2, "uint8", scale=1 / 255)}
    rb = make(128, schema=schema, sampler=sampler, batch_size=128)
    writes = (
        (rb.extend, IMAGES),
        (rb.extend, IMAGES.double().numpy() + 1e-3),
        (compiler(rb.extend, "eager"), IMAGES),
    )
    for write, given in *writes, (rb.extend, torch.arange(256).view(128, 2)):
        _, info = write({"image": given}, return_info=True)
        reads = (
            rb[:],
            rb.sample(),
            rb.sample(out={"image": IMAGES * 0}),
            next(iter(rb)),
            rb.get(info["row_id"])[0],
        )
        assert all(torch.equal(own["image"], IMAGES) for own in reads)
    assert torch.equal(compiler(rb.sample, "eager")()["image"], IMAGES)
    for change in rb.extend, lambda rows: rb.update(torch.arange(128), rows):
        for _ in range(2):  # Whole floats are no stored bytes, on the fast path either.
            change({"image": torch.ones(128, 2)})
            assert (rb[:]["image"] == 1).all()
        for bad in 1.01, -0.01, torch.nan:
            with pytest.raises(SchemaError):
                change({"image": torch.full((128, 2), bad)}), rb.check()
    assert rb.stats()["bytes"] < 128 * 2 * 4 + 10_000


def test_both_are_kept_in_files_snapshots_and_configs(serve, tmp_path):
    with ReplayBuffer(4, path=tmp_path / "t", schema=SCHEMA) as rb:
        rb.add({"t": 1}), rb.dumps(tmp_path / "s")
    (loaded := ReplayBuffer(4)).loads(tmp_path / "s")
    for rb in loaded, ReplayBuffer(4, path=tmp_path / "t"):
        assert repr(rb.schema) == repr(SCHEMA)
    assert eval(repr(SCHEMA)) == SCHEMA
    with pytest.raises(SchemaError, match="scale"):
        ReplayBuffer(4, schema={**SCHEMA, "image": Field(2, "uint8")}).loads(tmp_path / "s")
    (config := tmp_path / "server.toml").write_text(
        '[tables.a]\ncapacity = 2\nschema.x = { dtype = "int8", scale = 0.5, default = -1.5 }\n'
        'schema.y = { dtype = "float32", default = 0.25 }\nschema.scale = "int8"'
    )
    rb = connect(serve(config).address)
    rb.add({"scale": 3})
    assert rb[0] == {"x": -1.5, "y": 0.25, "scale": 3}


@pytest.mark.parametrize(
    "arguments",
    [
        {"dtype": "float32", "scale": 0.5},
        {"dtype": "uint8", "scale": 0},
        {"dtype": "uint8", "scale": "big"},
        {"dtype": "uint8", "scale": 1 / 255, "default": 2},
        {"dtype": "int8", "default": 0.5},
        {"default": "none"},
    ],
)
def test_impossible_ones_are_refused(arguments):
    with pytest.raises(ArgumentError, match=r"scale|default"):
        Field(**arguments)


@pytest.mark.parametrize("axis", [0, -1])
def test_frames_that_are_joined_along_their_channels_are_stored_once(make, axis):
    video = torch.randint(256, (53, 3, 32, 32), dtype=torch.uint8)
    stacks = torch.cat([video[n : 51 + n] for n in range(3)], 1).movedim(1, axis or 1)
    rb = make(5000, frames=[Frames(["obs", "next_obs"], axis, channels=3)])
    rb.extend(rows := {"obs": stacks[:-1], "next_obs": stacks[1:]})
    torch.testing.assert_close(rb[:], rows)
    assert rb.stats()["bytes"] < 5000 * video[0].numel() * 1.5
    with pytest.raises(SchemaError, match="9 channels"):
        make(5, frames=[Frames(["obs"], axis, channels=2)]).extend(rows)


def test_start_takes_several_tables(serve):
    tables = {
        "replay": {"capacity": "1k", "alpha": 0.5, "schema": SCHEMA},
        "q": {"capacity": 2, "kind": "queue"},
    }
    address = serve(tables=tables).address
    assert (connect(address, "replay").capacity, connect(address, "q").stats()["kind"]) == (
        1000,
        "queue",
    )
    for settings, message in [
        ({"tables": tables, "capacity": 3}, "Keep one"),
        ({"tables": {"a": {"capacty": 3}}}, "capacity"),
        ({"tables": {"a": {"capacity": 0}}}, "The table 'a'"),
        ({"tables": ["a"]}, "tables must be like"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            rbserver.start(**settings)


def test_an_export_is_imported_at_its_own_scale_or_not_at_all(tmp_path):
    rb = ReplayBuffer(3, schema={"x": Field((), "uint8", scale=0.5), "t": Field()})
    rb.extend({"x": torch.tensor([1.5, 2, 0]), "t": torch.arange(3)})
    export_rows(rb, tmp_path / "rows.npz")
    import_rows(best := ReplayBuffer(1, keep=Best("t")), tmp_path / "rows.npz")
    assert best[0] == {"x": 0, "t": 2}
    for field in Field(), Field((), "uint8", scale=0.25):
        with pytest.raises(SchemaError, match="same scale"):
            import_rows(ReplayBuffer(3, schema={"x": field, "t": Field()}), tmp_path / "rows.npz")
