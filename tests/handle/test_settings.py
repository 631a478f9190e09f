"""A setting is obeyed or refused, and a default never trains on wrong rows quietly."""

import numpy as np
import pytest
import torch

from rbclient import (
    ArgumentError,
    Mix,
    NStep,
    Prioritized,
    ReplayBuffer,
    Slice,
    Uniform,
    WithoutReplacement,
)

T = np.arange(6.0, dtype="f4")


def folded(rows, make=ReplayBuffer, **keys):
    sampler = WithoutReplacement(shuffle=False)
    rb = make(6, layout="time", output="numpy", sampler=sampler, window=NStep(2, 0.5, **keys))
    rb.extend(rows)
    return rb.sample(6, return_info=True)


@pytest.mark.parametrize("limit", ["truncations", "timeouts", "time_outs", "TimeLimit.truncated"])
def test_a_time_limit_is_no_termination(limit):
    rows = {"reward": T, "next_obs": T, "dones": np.isin(T, (1, 5)), limit: T == 1}
    with pytest.raises(ArgumentError, match="done_key="):
        folded(rows)
    wanted = [0.25, 0.5, 0.25, 0.25, 0, 0]
    assert folded(rows, done_key="dones")[1]["discount"].tolist() == wanted
    assert folded(rows, done_key="dones", truncated_key=limit)[1]["discount"].tolist() == wanted
    assert folded(rows, terminated_key="dones")[1]["discount"].tolist() == wanted
    for name, flag in (("done", rows["dones"]), ("terminated", T == 5)):
        assert folded({**rows, name: flag})[1]["discount"].tolist() == wanted


def test_a_nested_next_field_comes_from_the_last_step_unless_it_is_part_of_an_observation():
    rows = {"reward": T, "done": T == 5, "agent": {"obs": T, "next_obs": T + 1}}
    batch, _ = folded({**rows, "obs": {"next_piece": T}, "next_obs": {"next_piece": T + 1}})
    assert batch["agent"]["next_obs"].tolist() == [2, 3, 4, 5, 6, 6]
    assert batch["agent"]["obs"].tolist() == batch["obs"]["next_piece"].tolist() == T.tolist()
    assert folded(rows)[0]["agent"]["next_obs"][0] == 2


def test_two_groups_rewards_are_both_summed_or_asked_for(make):
    groups = {"red": {"reward": T}, "blue": {"reward": -T.astype("f8")}}
    rows = {"next": {**groups, "obs": T, "done": T == 5}}
    keys = [("next", "red", "reward"), ("next", "blue", "reward")]
    with pytest.raises(ArgumentError, match=r"leave field \('next', 'blue', 'reward'\)"):
        folded(rows, make, reward_key=keys[0])
    summed = folded(rows, make, reward_key=keys)[0]["next"]
    assert summed["red"]["reward"].tolist() == [0.5, 2, 3.5, 5, 6.5, 5]
    assert summed["blue"]["reward"].tolist() == (-summed["red"]["reward"]).tolist()


def test_a_past_reward_within_an_observation_is_no_groups():
    rows = {
        "reward": T,
        "obs": {"reward": T},
        "next": {"reward": T, "obs": {"reward": T}, "done": T == 5},
    }
    batch, _ = folded(rows)
    assert (batch["next"]["reward"][0], batch["next"]["obs"]["reward"][0]) == (0.5, 1)


def test_an_option_cannot_be_set_afterwards():
    rb = ReplayBuffer(4)
    for owner, name in [
        *((rb, n) for n in ("window", "batch_size", "sampler", "beta")),
        (Mix({rb: 1}), "batch_size"),
    ]:
        with pytest.raises(ArgumentError, match=f"{name} is fixed"):
            setattr(owner, name, 5)
    rb.note = "one's own"
    assert rb.note == "one's own"


@pytest.mark.parametrize(
    ("option", "base", "args"),
    [("sampler", Uniform, ()), ("sampler", Prioritized, ()), ("window", Slice, (2,))],
)
def test_a_subclass_whose_methods_would_never_be_called_is_refused(option, base, args):
    with pytest.raises(ArgumentError, match=r"Mine.sample\(\) would never be called"):
        ReplayBuffer(4, **{option: type("Mine", (base,), {"sample": lambda self: 0})(*args)})
    preset = type(
        "Preset",
        (base,),
        {"__init__": lambda self: base.__init__(self, *args), "anneal": lambda self: 0},
    )
    assert ReplayBuffer(4, **{option: preset()}).add({"done": torch.tensor(True)}) == 0


def test_parts_of_actions_and_observations_stay_with_their_step():
    seen = {"piece": T, "next_piece": T, "action": T, "reward": T}
    rows = {"reward": T, "terminated": T < 0, "dones": T == 1, "action": {"next_node": T}}
    batch, _ = folded(
        {**rows, "view": seen, "next_view": seen, "agent": {"map": seen, "next_map": seen}}
    )
    kept = batch["action"]["next_node"], *batch["view"].values(), *batch["agent"]["map"].values()
    assert all(column.tolist() == T.tolist() for column in kept)
    assert batch["agent"]["next_map"]["piece"].tolist() == [1, 1, 3, 4, 5, 5]
