"""Configs are read as people save them."""

import numpy as np
import pytest

from helpers import ROOT
from rbclient import ArgumentError, Field, connect
from rbserver.service.config import load

TEXT = 'name = "a" # café\n[tables.replay]\ncapacity = 1000\n'


@pytest.fixture
def read(tmp_path):
    def read(text, **flags):
        path = tmp_path / "server.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(path, flags, "default")

    return read


@pytest.mark.parametrize("path", sorted((ROOT / "configs").iterdir()), ids=lambda path: path.name)
def test_the_shipped_configs_serve(path, serve, tmp_path):
    name, table = next(iter(load(path, {}, "unused").tables.items()))
    rb = connect(serve(path, dir=tmp_path).address, name, output="numpy", timeout=0)
    fields = rb.schema or {"obs": Field((4,))}
    count = table.min_size
    rb.extend({key: np.ones((count, *field.shape), field.dtype) for key, field in fields.items()})
    assert rb.sample(1)["obs"].all()


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("cp1252"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("cap", "\xa0\xa0cap").replace(" ", "\xa0"),
        TEXT.rstrip(),
    ],
)
def test_encodings_and_line_ends_do_not_matter(read, saved):
    assert read(saved) == read(TEXT)


@pytest.mark.parametrize(
    "size", ["1_000_000", "1e6", '"1M"', '"1m"', '"1000k"', '"0.001 G"', '"1,000,000"', "1000000.0"]
)
def test_sizes(read, size):
    assert read(TEXT.replace("1000", size)).tables["replay"].capacity == 1_000_000


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("capacity", "capactiy", r"'capactiy' .* in \[tables.replay\]\. Did you mean 'capacity'"),
        ("capacity", "Capacity", "Did you mean 'capacity'"),
        ("tables.", "table.", "Did you mean 'tables'"),
        ("[tables.replay]", "", "belongs under a table's heading"),
        ("tables.replay", "tables", "directly under"),
        ("tables.replay", 'tables."../x"', "cannot be a table's name"),
        ("1000", '1000\nname = "b"', "belongs at the top"),
        ("1000", "1M", "line 3.*capacity = 1M.*quotes"),
        ("1000", "100.000", "ambiguous"),
        ("1000", "1.5", "whole number"),
        ("1000", '"1GB"', "whole number"),
        ("1000", "true", "whole number"),
        ("1000", "inf", "whole number"),
        ("1000", "1e99", "at most"),
        ("1000", "0", "at least 1"),
        ("1000", "10\nmin_size = 11", r"min_size \(11\) is above capacity \(10\)"),
        ("1000", "10\ntolerance = 1", "without samples_per_insert"),
        ("1000", "10\nsamples_per_insert = 0", "above 0"),
        ("1000", "10\nsamples_per_insert = nan", "finite"),
        ("1000", "10\nschema.x = {shape = [2], dtyp = 'bool'}", "Did you mean 'dtype'"),
        ("1000", "10\nschema.x = 'float'", "schema.x.*Did you mean 'float32"),
        ("1000", "10\nschema.x = [2]", "schema.x"),
        ('"a"', '"a"\ndir = "b"', "both set"),
        ('"a"', '"../a"', "cannot be a server's name"),
    ],
)
def test_mistakes_are_explained(read, old, new, message):
    with pytest.raises(ArgumentError, match=f"server.toml.*{message}"):
        read(TEXT.replace(old, new))


def test_a_schema_may_be_declared(read):
    config = read(
        TEXT + "[tables.replay.schema]\nobs = { shape = [4], dtype = 'uint8' }\nnext.done = 'bool'"
    )
    assert config.tables["replay"].schema.tree() == {
        "obs": Field((4,), "uint8"),
        "next": {"done": Field((), "bool")},
    }


def test_flags_replace_the_files_values(read, tmp_path):
    config = read(TEXT, dir=tmp_path, capacity="2k")
    assert (config.address.folder, config.tables["replay"].capacity) == (tmp_path, 2000)
    with pytest.raises(ArgumentError, match="2 tables"):
        read(TEXT + "[tables.other]\ncapacity = 1", capacity=5)


def test_a_dir_is_relative_to_the_config(read, tmp_path):
    assert read(TEXT.replace("name", "dir")).address.folder == tmp_path / "a"
