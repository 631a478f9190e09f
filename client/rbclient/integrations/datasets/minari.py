"""Minari's datasets, read by Minari."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rbclient.integrations.datasets import foreign
from rbclient.integrations.datasets.base import Chunk, Dataset, library, map_tree
from rbserver.errors import ArgumentError, FormatError


def read(folder: Path) -> Dataset:
    """`folder` is the dataset's "data"."""
    minari = library("minari")
    stated = json.loads((folder / "metadata.json").read_bytes())
    if not {"observation_space", "action_space"} <= set(stated):
        raise FormatError(
            "This Minari dataset does not state its spaces, and Minari would run the code that it "
            "names to find them. Save it again with a newer Minari."
        )
    for file in [*folder.glob("*.hdf5"), *folder.glob("0/part-0.*")]:
        foreign.refuse_pointer(file)
    try:
        dataset = minari.MinariDataset(folder)
    except ImportError as error:
        raise ArgumentError(f"Minari needs another package for this dataset: {error}") from None
    described = dataset.storage.get_episode_metadata(dataset.episode_indices)
    lengths = [int(episode["total_steps"]) for episode in described]
    if sum(lengths) != stated["total_steps"]:
        raise FormatError(
            f"This Minari dataset states {stated['total_steps']:,} steps, but its episodes have "
            f"{sum(lengths):,}. Download it again."
        )

    def check(episode: Any, length: int) -> None:
        if len(episode.rewards) != length:
            raise FormatError(
                f"Minari gives {len(episode.rewards):,} of the {length:,} steps of episode "
                f"{episode.id}. Before 0.6 it splits long Arrow and Parquet episodes: upgrade it. "
                "Otherwise, download the dataset again."
            )

    if lengths:  # Before any row is written.
        check(dataset[int(np.argmax(lengths))], max(lengths))

    def chunks() -> Iterator[Chunk]:
        for episode, length in zip(dataset.iterate_episodes(), lengths, strict=True):
            check(episode, length)
            steps = {
                "obs": map_tree(lambda column: column[:-1], episode.observations),
                "action": episode.actions,
                "reward": np.asarray(episode.rewards, np.float32),
                "next_obs": map_tree(lambda column: column[1:], episode.observations),
                "terminated": np.asarray(episode.terminations, bool),
                "truncated": np.asarray(episode.truncations, bool),
            }
            yield (
                steps,
                len(steps["reward"]),
                not (steps["terminated"][-1:] | steps["truncated"][-1:]).any(),
            )

    return Dataset(sum(lengths), chunks())
