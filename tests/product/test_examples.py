"""The examples and the docs' code, run as people run them."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import ROOT, background, python
from rbclient import Finished, connect

EXAMPLES = ROOT / "examples"


def leftovers(demo):
    name = f"cartpole-{demo.pid}"
    found = [entry for entry in os.listdir("/dev/shm") if entry.endswith(name)]
    for command in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [command] * (name.encode() in command.read_bytes().split(b"\0"))
        except OSError:
            continue
    return found


def news_in(errors):
    """Without what depends on the machine: a wait for a slow learner, and torch's lack of a GPU."""
    usual = re.compile(r"Still waiting\.|No CUDA runtime is found")
    return [line for line in errors.splitlines() if not usual.search(line)]


@pytest.mark.parametrize("options", [[], ["--prioritized", "--n-step", "3"]], ids=["plain", "both"])
@pytest.mark.slow
@pytest.mark.compiles
def test_the_demo_learns_and_leaves_nothing_behind(options):
    # Random play returns about 22. `make demo` goes on to 450.
    with background(EXAMPLES / "demo.py", "--goal", 150, *options) as demo:
        output, errors = demo.communicate(timeout=280)
    assert demo.returncode == 0, errors
    assert [line.split()[3] for line in news_in(errors)] == ["started", "stopping,", "stopped;"]
    assert float(re.search(r"Solved: a mean return of ([\d.]+)", output)[1]) >= 150
    assert leftovers(demo) == []


@pytest.mark.slow
def test_impala_solves_cartpole():
    with background(EXAMPLES / "impala.py") as impala:
        output, errors = impala.communicate(timeout=280)
    assert (impala.returncode, news_in(errors)) == (0, [])
    assert float(re.search(r"Solved: a mean return of ([\d.]+)", output)[1]) >= 475


@pytest.mark.parametrize("ratio", [0.8, 0])
@pytest.mark.slow
def test_bit_flipping_is_solved_only_with_hindsight(ratio):
    with background(EXAMPLES / "bit_flipping.py", "--ratio", ratio, "--rounds", 120) as example:
        output, errors = example.communicate(timeout=280)
    solved = float(re.search(r"([\d.]+)% of new goals", output)[1])
    assert (errors, solved >= 95 if ratio else solved < 1) == ("", True), output


@pytest.mark.slow
def test_two_sac_learners_share_a_table_and_swing_the_pendulum_up():
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = f"--master-port={free.getsockname()[1]}"
    with background(*torchrun, port, EXAMPLES / "sac_ddp.py") as sac:
        output, errors = sac.communicate(timeout=280)
    assert sac.returncode == 0, errors
    assert float(re.search(r"Solved: a mean return of (-[\d.]+)", output)[1]) >= -200


@pytest.mark.long
def test_td3_swings_the_pendulum_up_in_one_graph_with_a_resident_table():
    with background(EXAMPLES / "fast_td3.py") as td3:
        output, errors = td3.communicate(timeout=280)
    assert td3.returncode == 0, errors
    assert float(re.search(r"Solved: a mean return of (-[\d.]+?)\.$", output)[1]) >= -175


@pytest.mark.slow
def test_atari_dqn_runs_and_its_collectors_stay_light():
    options = ("--updates", 3, "--capacity", 2000, "--min-size", 200, "--collectors", 1, "--eager")
    env = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    with background(EXAMPLES / "atari_dqn.py", *options, env=env) as dqn:
        output, imports = dqn.communicate(timeout=280)
    assert dqn.returncode == 0, imports[-2000:]
    assert re.search(r"3 updates .* [12]\d MB", output)
    modules = [line.split("|")[-1].strip() for line in imports.splitlines()]
    assert (modules.count("ale_py"), modules.count("torch._dynamo")) == (1 + 1, 1)


def save_a_tiny_chat_model(folder):
    import tokenizers
    import torch
    import transformers

    words = ["<end>", "<other>", *"0123456789abcdefghijklmnopqrst"]
    letters = tokenizers.Tokenizer(
        tokenizers.models.BPE({word: n for n, word in enumerate(words)}, [], unk_token="<other>")
    )
    letters.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters,
        eos_token="<end>",
        pad_token="<end>",
        chat_template="{% for message in messages %}{{ message.content }}{% endfor %}",
    ).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


@pytest.mark.slow
def test_grpo_teaches_a_random_model_to_stop_after_a_number(tmp_path):
    save_a_tiny_chat_model(tmp_path)
    options = ("--model", tmp_path, "--updates", 50, "--lr", 0.01, "--max-lag", 1)
    with background(EXAMPLES / "grpo.py", *options) as grpo:
        output, errors = grpo.communicate(timeout=280)
    assert (grpo.returncode, news_in(errors)) == (0, [])
    rewards = [float(reward) for reward in re.findall(r"reward ([\d.]+)", output)]
    # The format alone earns 0.25, and this model is too small to learn the sums.
    assert rewards[0] < 0.1 and max(rewards[-4:]) > 0.2, output
    assert max(map(int, re.findall(r"lag (\d+)", output))) <= 1, output
    assert int(re.findall(r"(\d+) stale", output)[-1]) > 0, output


def test_an_interrupted_demo_leaves_nothing_behind():
    with background(EXAMPLES / "demo.py") as demo:
        assert demo.stdout.readline().startswith("Ready")
        assert leftovers(demo)
        demo.send_signal(signal.SIGINT)
        demo.communicate(timeout=60)
    assert leftovers(demo) == []


@pytest.mark.slow
@pytest.mark.compiles
def test_the_collector_and_the_learner_each_run_alone_against_a_plain_server(serve):
    address = serve(capacity=1000).address
    for example, *options in (
        ("collector.py", "--steps", "300"),
        ("learner.py", "--updates", "3", "--goal", "0"),
    ):
        subprocess.run([sys.executable, EXAMPLES / example, address, *options], check=True)
    rb = connect(address)
    assert len(rb) == 300
    with pytest.raises(Finished):
        rb.add(rb[0])


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
@pytest.mark.wide
def test_the_code_in_the_docs_runs(page, tmp_path):
    assert python(code_of(page) + "\nprint('ran')", cwd=tmp_path).endswith("ran")


@pytest.mark.slow
def test_the_tutorials_programs_learn_and_end(tmp_path, name):
    page = (ROOT / "docs/tutorial.md").read_text()
    for file, text in re.findall(r'```\w+ title="(.*?)"\n(.*?)```', page, re.DOTALL):
        (tmp_path / file).write_text(text.replace('"bandit"', f'"{name}"'))
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    output = subprocess.check_output(["sh", "run.sh"], cwd=tmp_path, env=env, timeout=280)
    assert output.endswith(b"It pulls the better arm.\n")
