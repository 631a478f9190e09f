"""Teach a language model to answer sums in a few tokens, by asynchronous GRPO.

    pip install transformers
    python examples/grpo.py [--model NAME_OR_FOLDER]

A generator, a scorer and a trainer are three processes that meet at one queue. The generator
writes groups of answers, the scorer fills in their rewards, and the trainer takes whole groups
that are fresh enough. Only a small adapter is trained and sent back. Ctrl-C stops all three.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import re
import time

import torch
import transformers
from torch import nn

import rbclient
import rbserver
from rbclient import Field, Ragged

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder")
parser.add_argument("--updates", type=int, default=40)
parser.add_argument("--max-lag", type=int, default=2, help="updates that an answer may be behind")
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--seed", type=int, default=0)

GROUP = 8  # Answers to one prompt.
BATCH_SIZE = 4 * GROUP  # The most answers in one update,
BATCH_TOKENS = 1024  # and the most tokens, which bounds the trainer's memory.
ANSWER_TOKENS = 12
LAYERS, RANK = 8, 8  # Of the adapter.
CLIP = 0.2  # How far an answer's probabilities may move from when it was drawn.
REPORT_EVERY = 5  # Updates.

SCHEMA = {
    "tokens": Ragged(128, "int64", mean=48),  # The prompt, and then the answer.
    "log_probs": Ragged(ANSWER_TOKENS, "float32"),  # Of the answer, when it was drawn.
    "prompt": Field((), "int64"),  # The same within a group, and never used again.
    "version": Field((), "int64"),  # Of the weights that drew the answer.
    "sum": Field((), "int64"),
    "reward": Field((), "float32", late=True),
}
TABLES = {
    # Room for an incomplete batch, a stale one that came after remove(), and a fresh one.
    "rollouts": {"capacity": 3 * BATCH_SIZE, "tasks": ["score", "train"], "schema": SCHEMA},
    "weights": {"capacity": 4},
}


def add_adapter(model):
    """Freeze the model, and add a low-rank term (LoRA) to each linear map of its last layers."""
    model.requires_grad_(False)
    adapter = nn.ModuleList()
    for linear in model.base_model.layers[-LAYERS:].modules():
        if isinstance(linear, nn.Linear):
            down = nn.Linear(linear.in_features, RANK, bias=False)
            up = nn.Linear(RANK, linear.out_features, bias=False)
            nn.init.zeros_(up.weight)
            term = nn.Sequential(down, up)
            linear.register_forward_hook(lambda _, inputs, out, term=term: out + term(*inputs))
            adapter.append(term)
    return adapter


def generate(address, model, adapter, tokenizer):
    rollouts = rbclient.connect(address, "rollouts", timeout=None)
    weights = rbclient.connect(address, "weights")
    version, end, prompts = 0, tokenizer.eos_token_id, BATCH_SIZE // GROUP
    model.generation_config = transformers.GenerationConfig(  # The plain softmax, as in the loss.
        do_sample=True,
        top_k=0,
        max_new_tokens=ANSWER_TOKENS,
        eos_token_id=end,
        pad_token_id=end,
        output_logits=True,
        return_dict_in_generate=True,
    )
    for first in itertools.count(step=prompts):
        state_dict, info = weights.latest(newer_than=version, return_info=True)
        if state_dict is not None:
            adapter.load_state_dict(state_dict)
            version = int(info["row_id"])

        terms = torch.randint(1, 20, (prompts, 2)).repeat_interleave(GROUP, 0)
        system = {"role": "system", "content": "Be brief."}
        chats = [[system, {"role": "user", "content": f"What is {a} + {b}?"}] for a, b in terms]
        asked = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        drawn = model.generate(**asked)
        answers = drawn.sequences[:, asked.input_ids.shape[1] :]
        log_probs = torch.stack(drawn.logits, 1).log_softmax(-1).gather(2, answers[..., None])
        ends = answers == end
        in_answer = ends.cumsum(1) - ends.long() == 0  # Up to the first end, and with it.
        real = torch.cat([asked.attention_mask.bool(), in_answer], 1)
        rollouts.extend(
            {
                "tokens": [row[keep] for row, keep in zip(drawn.sequences, real, strict=True)],
                "log_probs": [row[keep, 0] for row, keep in zip(log_probs, in_answer, strict=True)],
                "prompt": first + torch.arange(BATCH_SIZE) // GROUP,
                "version": torch.full((BATCH_SIZE,), version),
                "sum": terms.sum(1),
            }
        )


def reward_of(answer, right_sum, tokenizer):
    """1 for stopping in time after the right number, 0.25 after a wrong one, and otherwise 0."""
    number = re.search(r"([0-9]+)\.?\s*$", tokenizer.decode(answer[:-1]))
    if answer[-1] != tokenizer.eos_token_id or not number:
        return 0.0
    return 1.0 if int(number[1]) == right_sum else 0.25


def score(address, tokenizer):
    rollouts = rbclient.connect(address, "rollouts", timeout=None)
    keys = ["tokens", "log_probs", "sum"]
    while True:
        with rollouts.take(BATCH_SIZE, task="score", keys=keys, at_least=1) as lease:
            tokens, in_answer = tokens_of(lease.batch)
            rows = zip(tokens, in_answer, lease.batch["sum"], strict=True)
            rewards = [reward_of(row[mask], right, tokenizer) for row, mask, right in rows]
            lease.fill({"reward": rewards})


def tokens_of(batch):
    """The tokens, padded only as far as the longest row, and a mask of the answers among them."""
    stop = batch["tokens"]["length"][:, None]
    start = stop - batch["log_probs"]["length"][:, None]
    position = torch.arange(stop.max())
    return batch["tokens"]["values"][:, : stop.max()], (start <= position) & (position < stop)


def loss_of(model, batch):
    tokens, in_answer = tokens_of(batch)
    hidden = model.base_model(tokens[:, :-1], use_cache=False).last_hidden_state
    logits = model.get_output_embeddings()(hidden[in_answer[:, 1:]])
    log_probs = -nn.functional.cross_entropy(logits, tokens[in_answer], reduction="none")

    lengths = batch["log_probs"]["length"]
    drawn = batch["log_probs"]["values"][torch.arange(ANSWER_TOKENS) < lengths[:, None]]
    reward = batch["reward"].view(-1, GROUP)  # A group's rows are next to each other.
    advantage = (reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-4)
    advantage, ratio = advantage.flatten().repeat_interleave(lengths), (log_probs - drawn).exp()
    return -torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()


def train(address, model, adapter, args):
    rollouts = rbclient.connect(address, "rollouts", timeout=300)
    weights = rbclient.connect(address, "weights")
    optimizer = torch.optim.Adam(adapter.parameters(), lr=args.lr)
    started, rewards, lag, stale = time.monotonic(), [], 0, 0
    for update in range(1, args.updates + 1):
        version, oldest = update - 1, update - 1 - args.max_lag
        weights.add(adapter.state_dict())  # Its row id is its version.
        stale += rollouts.remove(where={"version": (None, oldest - 1)})
        with rollouts.take(
            BATCH_SIZE,
            task="train",
            group=("prompt", GROUP),
            where={"version": (oldest, None)},
            budget=("tokens", BATCH_TOKENS),
        ) as lease:
            optimizer.zero_grad()
            loss_of(model, lease.batch).backward()
            nn.utils.clip_grad_norm_(adapter.parameters(), 1.0)
            optimizer.step()

        rewards += lease.batch["reward"].tolist()
        lag = max(lag, version - int(lease.batch["version"].min()))
        if update % REPORT_EVERY == 0 or update == args.updates:
            mean, right = sum(rewards) / len(rewards), rewards.count(1) / len(rewards)
            print(
                f"{time.monotonic() - started:5.0f} s  {update:4} updates  {stale:4} stale  "
                f"lag {lag}  {right:4.0%} right  reward {mean:.2f}  {'#' * round(30 * mean)}",
                flush=True,
            )
            rewards, lag = [], 0
    rollouts.finish()


def until_the_end(work, *args):
    with contextlib.suppress(rbclient.Finished, rbclient.Closed, KeyboardInterrupt):
        work(*args)


def main(args):
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    adapter = add_adapter(model)
    with rbserver.start(tables=TABLES) as server:
        for work, *rest in ((generate, model, adapter, tokenizer), (score, tokenizer)):
            multiprocessing.get_context("fork").Process(  # The frozen weights stay shared.
                target=until_the_end, args=(work, server.address, *rest), daemon=True
            ).start()
        train(server.address, model, adapter, args)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main(parser.parse_args())
