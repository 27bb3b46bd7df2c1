"""Post-train a small Hugging Face model with GRPO and with GSPO, on the CPU, and plot its reward.

The model is asked for small sums. Half of its reward is for the right sum, and half for stopping within
ten tokens. Every advantage, log-probability and loss, and the gradient up to the logits, is ppo_core's.
"""

import argparse
import copy
import itertools
import random
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ppo_core.torch as rl
import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS_PER_STEP, GROUP_SIZE, MAX_TOKENS = 2, 8, 10
TRAINED_LAYERS, LEARNING_RATE, EPOCHS, KL_COEF = 6, 1e-4, 2, 0.04
UNSEEN_PROMPTS, UNSEEN_SAMPLES = 16, 4
LOSSES = {"grpo": rl.policy_loss, "gspo": rl.gspo_loss}

Problem = tuple[int, int]


class Batch(NamedTuple):
    ids: Tensor  # [B, P + T]: prompts padded on the left, then responses padded on the right
    attention: Tensor  # [B, P + T]
    mask: Tensor  # [B, T]: true on the tokens that the model wrote, its end-of-text included
    rewards: Tensor  # [B]
    texts: list[str]


class Run(NamedTuple):
    rewards: list[float]  # the mean of each step's batch
    unseen: float  # the mean on unseen prompts, after the last step


def split_problems() -> tuple[list[Problem], list[Problem]]:
    """Sums to train on, and unseen ones. No unseen sum is a training sum turned around."""
    problems = list(itertools.combinations_with_replacement(range(1, 13), 2))
    random.Random(0).shuffle(problems)
    return problems[UNSEEN_PROMPTS:], problems[:UNSEEN_PROMPTS]


def chat(problem: Problem) -> list[dict[str, str]]:
    return [
        {"role": "system", "content": "You are helpful."},
        {"role": "user", "content": "What is {} + {}?".format(*problem)},
    ]


def reward(problem: Problem, text: str, stopped: bool) -> float:
    """Half for a last number that is the sum, and half for stopping."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", text)
    return 0.5 * (bool(numbers) and float(numbers[-1]) == sum(problem)) + 0.5 * stopped


def load(name: str) -> tuple[Any, Any]:
    """The tokenizer, and the model with all but its top layers frozen."""
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    # In evaluation mode, as dropout would move the ratios while the weights stand still.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False)
    model.model.layers[-TRAINED_LAYERS:].requires_grad_(True)
    return tokenizer, model


def sample(model: Any, tokenizer: Any, problems: Sequence[Problem], group_size: int) -> Batch:
    """`group_size` consecutive responses to each problem, graded."""
    problems = [problem for problem in problems for _ in range(group_size)]
    prompts = tokenizer.apply_chat_template(
        [chat(problem) for problem in problems],
        add_generation_prompt=True,
        padding=True,
        return_dict=True,
        return_tensors="pt",
    )
    # The loss takes these for samples of the model's own distribution, so nothing may reshape it.
    plain = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    ids = model.generate(
        **prompts, do_sample=True, max_new_tokens=MAX_TOKENS, eos_token_id=tokenizer.eos_token_id, **plain
    )
    responses = ids[:, prompts["input_ids"].shape[1] :]
    ends = responses == tokenizer.eos_token_id
    mask = ends.cumsum(1) - ends.long() == 0
    texts = tokenizer.batch_decode(responses, skip_special_tokens=True)
    rewards = torch.tensor(list(map(reward, problems, texts, ends.any(1).tolist())))
    return Batch(ids, torch.cat([prompts["attention_mask"], mask], 1), mask, rewards, texts)


def log_probs(model: Any, batch: Batch) -> Any:
    """Of the responses' tokens. The logits at each position are about the next token."""
    length = batch.mask.shape[1]
    logits = model(
        batch.ids[:, :-1], attention_mask=batch.attention[:, :-1], logits_to_keep=length, use_cache=False
    ).logits
    return rl.token_logprobs(logits, batch.ids[:, -length:], batch.mask).logp


def objective(algorithm: str, batch: Batch, logp: Tensor, old_logp: Tensor, ref_logp: Tensor) -> Any:
    """`eps` and `kl_ratio` are TRL's, so that this is the loss of its `GRPOTrainer`."""
    advantages = rl.group_advantages(batch.rewards, group_size=GROUP_SIZE, eps=1e-4)
    return LOSSES[algorithm](
        logp,
        old_logp,
        advantages,
        batch.mask,
        ref_logp=ref_logp,
        kl_coef=KL_COEF,
        kl_ratio=True,
        reduction="seq_mean",
    )


def train(
    algorithm: str, model: Any, reference: Any, tokenizer: Any, problems: list[Problem], steps: int, seed: int
) -> list[float]:
    torch.manual_seed(seed)
    rng, rewards = random.Random(seed), []
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(parameters, LEARNING_RATE)
    for step in range(1, steps + 1):
        started = time.perf_counter()
        batch = sample(model, tokenizer, rng.sample(problems, PROMPTS_PER_STEP), GROUP_SIZE)
        with torch.no_grad():
            ref_logp = log_probs(reference, batch)
        for epoch in range(EPOCHS):
            logp = log_probs(model, batch)
            if epoch == 0:
                old_logp = logp.detach()
            result = objective(algorithm, batch, logp, old_logp, ref_logp)
            optimizer.zero_grad()
            result.loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
        rewards.append(batch.rewards.mean().item())
        print(
            f"{algorithm} step {step:>2}: reward {rewards[-1]:.2f}, KL {result.ref_kl:.3f}, "
            f"clipped {result.cut_fraction:4.0%}, {time.perf_counter() - started:4.1f} s, {batch.texts[0]!r}",
            flush=True,
        )
    return rewards


def evaluate(name: str, model: Any, tokenizer: Any, problems: list[Problem], seed: int) -> float:
    torch.manual_seed(seed)
    batch = sample(model, tokenizer, problems, UNSEEN_SAMPLES)
    mean, full = batch.rewards.mean().item(), (batch.rewards == 1).float().mean().item()
    print(f"{name}, on unseen prompts: reward {mean:.2f}; {full:.0%} right and stopped", flush=True)
    return float(mean)


def plot(untrained: float, runs: dict[str, Run], path: Path) -> None:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    curves, bars = figure.subplots(1, 2, sharey=True, width_ratios=[2, 1])
    bars.bar_label(bars.bar("untrained", untrained, color="grey"), fmt="%.2f")
    for algorithm, run in runs.items():
        label = algorithm.upper()
        (line,) = curves.plot(range(1, len(run.rewards) + 1), run.rewards, marker=".", label=label)
        bars.bar_label(bars.bar(label, run.unseen, color=line.get_color()), fmt="%.2f")
    curves.set(title="Training batches", xlabel="step", ylabel="mean reward", ylim=(0, 1.1))
    curves.locator_params(axis="x", integer=True)
    curves.legend(loc="lower right")
    bars.set_title("Unseen prompts")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", choices=list(LOSSES), help="run only this one")
    parser.add_argument("--model", default=MODEL, help="a chat model's name or folder (default %(default)s)")
    parser.add_argument("--steps", type=int, default=15, help="default %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default %(default)s")
    parser.add_argument("--plot", type=Path, default="runs/post-training.png", help="default %(default)s")
    args = parser.parse_args(arguments)
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    tokenizer, reference = load(args.model)
    training, unseen = split_problems()
    untrained, runs = evaluate("untrained", reference, tokenizer, unseen, args.seed), {}
    for algorithm in [args.algorithm] if args.algorithm else LOSSES:
        model = copy.deepcopy(reference)
        rewards = train(algorithm, model, reference, tokenizer, training, args.steps, args.seed)
        runs[algorithm] = Run(rewards, evaluate(algorithm, model, tokenizer, unseen, args.seed))
    plot(untrained, runs, args.plot)
    print(f"The plot is in {args.plot}")
    if short := [algorithm for algorithm, run in runs.items() if run.unseen <= untrained]:
        sys.exit(f"{' and '.join(short)} did not beat the untrained model on unseen prompts")


if __name__ == "__main__":
    main()
