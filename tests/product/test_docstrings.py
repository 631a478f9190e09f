"""The examples in docstrings run. Those of integrations need a cluster, an env or a dataset."""

import doctest
import importlib

import pytest
import torch

import rbclient
import rbserver
from helpers import ROOT

SOURCES = [*(ROOT / "client/rbclient").rglob("*.py"), *(ROOT / "rbserver").rglob("*.py")]
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("client.")
    for path in sorted(SOURCES)
    if ">>> " in path.read_text() and "integrations" not in path.parts
]


@pytest.mark.parametrize("module", MODULES)
def test_the_examples_run(module):
    names = {**vars(rbclient), "rbclient": rbclient, "rbserver": rbserver, "torch": torch}
    failed, tried = doctest.testmod(importlib.import_module(module), extraglobs=names)
    assert (failed, tried > 0) == (0, True)
