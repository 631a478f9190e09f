"""The examples in docstrings run. Ray's need a cluster, so on_ray.py runs those."""

import doctest
import importlib

import numpy as np
import pytest
import torch

import rbclient
import rbserver
from helpers import ROOT

SOURCES = [*(ROOT / "client/rbclient").rglob("*.py"), *(ROOT / "rbserver").rglob("*.py")]
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("client.")
    for path in sorted(SOURCES)
    if ">>> " in path.read_text() and path.name != "ray.py"
]


@pytest.mark.parametrize("module", MODULES)
def test_the_examples_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own = importlib.import_module(module)
    names = dict(vars(rbclient), rbclient=rbclient, rbserver=rbserver, torch=torch, np=np)
    failed, tried = doctest.testmod(own, globs=names | vars(own))
    assert (failed, tried > 0) == (0, True)


def test_the_reference_has_every_public_name():
    page = (ROOT / "docs/reference.md").read_text().split()
    names = {f"{own.__name__}.{name}" for own in (rbclient, rbserver) for name in own.__all__}
    assert names <= set(page)
