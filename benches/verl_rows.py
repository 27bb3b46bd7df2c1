"""Benchmark rows for the advantage step of verl's trainer, with and without the opt-in."""

import logging
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from ppo_core.integrations import verl as opt_in

from benches import verl_loader
from benches.row import Contest, Peer, normal, row, token_mask


@row("verl's compute_advantage, GAE, [512, 4096]", {})
def gae(rng: Generator) -> Contest:
    return _step(rng, "gae", 512, 4096)


@row("verl's compute_advantage, GAE, [1024, 16384]", {})
def gae_long(rng: Generator) -> Contest:
    return _step(rng, "gae", 1024, 16384)


@row("verl's compute_advantage, GRPO, [4096, 1024]", {})
def grpo(rng: Generator) -> Contest:
    return _step(rng, "grpo", 4096, 1024)


def _step(rng: Generator, estimator: str, rows: int, length: int) -> Contest:
    """A batch as the trainer holds it: an int64 mask, string ids, and a reward on each last token."""
    trainer = verl_loader.load_trainer()
    mask, values = token_mask(rng, rows, length).astype(np.int64), normal(rng, rows, length)
    rewards = np.zeros_like(values)
    rewards[np.arange(rows), mask.sum(1) - 1] = normal(rng, rows)
    prompts = np.array([str(uuid.UUID(bytes=rng.bytes(16))) for _ in range(rows // 8)], dtype=object)
    arrays = {"token_level_rewards": rewards, "response_mask": mask}
    if estimator == "gae":
        arrays["values"] = values
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    data, config = trainer.DataProto.from_dict(tensors, {"uid": prompts.repeat(8)}), trainer.AlgoConfig()

    def step(switch: Callable[[], None]) -> tuple[Any, Any]:
        switch()
        batch = trainer.compute_advantage(data, estimator, gamma=1.0, lam=0.95, config=config).batch
        return batch["advantages"], batch["returns"]

    logging.getLogger(opt_in.__name__).setLevel(logging.WARNING)  # it would report every switch
    theirs = Peer("verl", lambda: step(opt_in.disable), read=lambda pair: [x.numpy() * mask for x in pair])
    return Contest(lambda: step(opt_in.enable), list(arrays.values()), [theirs])
