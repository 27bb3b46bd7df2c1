"""A PPO update built from `ppo_core.nn`, on the CPU or with every array on the GPU.

    python examples/ppo_from_blocks.py [--device gpu]

The task is to name the largest of four numbers. An episode is one step, so its return is its reward.
"""

import argparse
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import ppo_core
from ppo_core import nn

CHOICES, SAMPLES, MINIBATCH, EPOCHS, UPDATES = 4, 512, 128, 2, 10

Array = Any  # a NumPy array or a GpuArray: the code is the same


class Network:
    """Layers with tanh between them, and Adam's moments for them."""

    def __init__(self, sizes: list[int], rng: np.random.Generator, place: Callable[[Any], Array]) -> None:
        arrays = []
        for inputs, outputs in pairwise(sizes):
            arrays += [rng.normal(0, 0.5 / np.sqrt(inputs), (outputs, inputs)), np.zeros(outputs)]
        self.parameters = [place(array.astype(np.float32)) for array in arrays]
        self.moments = [[place(np.zeros(array.shape, np.float32))] * 2 for array in arrays]
        self.inputs: list[Array] = []
        self.steps = 0

    def forward(self, x: Array) -> Array:
        self.inputs = []
        for weight, bias in zip(self.parameters[::2], self.parameters[1::2], strict=True):
            self.inputs.append(nn.activation(x, "tanh") if self.inputs else x)
            x = nn.linear(self.inputs[-1], weight, bias)
        return x

    def backward(self, grad: Array) -> list[Array]:
        """The gradients by the parameters, from that by the last result of `forward`."""
        grads: list[Array] = []
        for layer, x in reversed(list(enumerate(self.inputs))):
            grads[:0] = nn.linear_grad_parameters(grad, x)
            if layer > 0:
                grad = nn.activation_grad(nn.linear_grad_input(grad, self.parameters[2 * layer]), x, "tanh")
        return grads

    def step(self, grads: tuple[Array, ...]) -> None:
        self.steps += 1
        for i, grad in enumerate(grads):
            self.parameters[i], *self.moments[i] = nn.adam(
                self.parameters[i], grad, *self.moments[i], step=self.steps, learning_rate=0.01
            )


def update(actor: Network, critic: Network, rollout: list[Array], minibatches: list[Array]) -> None:
    """On the GPU, nothing here waits."""
    for rows in minibatches:
        observations, actions, old_logp, advantages, returns = (nn.gather(x, rows) for x in rollout)
        policy = ppo_core.categorical_policy_loss(
            actor.forward(observations), actions, old_logp, ppo_core.whiten(advantages), ent_coef=0.01
        )
        value = ppo_core.value_loss(critic.forward(observations), returns)
        grads = actor.backward(policy.grad) + critic.backward(nn.scale(value.grad, 0.5))
        clipped = nn.clip_grad_norm(grads, max_norm=0.5).grads
        actor.step(clipped[: len(actor.parameters)])
        critic.step(clipped[len(actor.parameters) :])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    on_gpu, rng = parser.parse_args().device == "gpu", np.random.default_rng(0)

    def place(x: Any) -> Array:
        return ppo_core.gpu.array(x) if on_gpu else x

    def fetch(x: Array) -> Any:
        return x.numpy() if on_gpu else x

    actor, critic = Network([CHOICES, 32, CHOICES], rng, place), Network([CHOICES, 32, 1], rng, place)
    for number in range(1, UPDATES + 1):
        observations = rng.standard_normal((SAMPLES, CHOICES), np.float32)
        placed = place(observations)
        logits, values = fetch(actor.forward(placed)), fetch(critic.forward(placed))
        actions = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
        logp = ppo_core.token_logprobs(logits, actions).logp
        rewards = (actions == observations.argmax(axis=1)).astype(np.float32)
        rollout = [placed, *map(place, (actions, logp, rewards - values[:, 0], rewards[:, None]))]
        order = np.concatenate([rng.permutation(SAMPLES) for _ in range(EPOCHS)])
        update(actor, critic, rollout, [place(rows) for rows in order.reshape(-1, MINIBATCH)])
        print(f"rollout {number}: share of right answers {rewards.mean():.2f}")


if __name__ == "__main__":
    main()
