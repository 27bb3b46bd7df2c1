"""The update against plain NumPy in float64, whose gradients are finite differences of the loss."""

import signal
import threading
import time

import numpy as np
import pytest
from oracles.nn import ACTIVATIONS
from ppo_core import Agent, _native
from ppo_core.train._learner import Architecture, Experience, Learner
from ppo_core.train._settings import Settings

HEADS = {"gaussian": (2, None), "discrete": (1, (3,)), "choices": (2, (2, 3))}
BASE = Settings.pick(vars(Agent(1, 2)._settings)) | {"target_kl": None, "seed": 0}


@pytest.fixture(params=_native._simd_levels())
def level(request):
    _native._set_simd(request.param)
    yield
    _native._set_simd(_native._simd_levels()[0])


def network(learner, flat, name, x):
    tensors = learner.architecture.views(flat)
    layers = sum(key.startswith(name) for key in tensors) // 2
    for i in range(layers):
        x = x @ tensors[f"{name}.{i}.weight"].T + tensors[f"{name}.{i}.bias"]
        x = ACTIVATIONS[learner.settings.activation](x) if i + 1 < layers else x
    return x


def scores(learner, flat, observations, actions, masks):
    """The log-probability of each action, and each entropy."""
    outputs, choices = network(learner, flat, "actor", observations), learner.architecture.choices
    if choices is None:
        log_std = learner.architecture.views(flat)["log_std"]
        constant = np.sum(log_std + np.log(2 * np.pi) / 2)
        return -(((actions - outputs) / np.exp(log_std)) ** 2).sum(1) / 2 - constant, constant + len(
            log_std
        ) / 2
    logp = entropy = 0
    outputs = outputs if masks is None else np.where(masks, outputs, -1e4)
    for logits, chosen in zip(np.split(outputs, np.cumsum(choices)[:-1], 1), actions.T, strict=True):
        logits = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
        logp += logits[np.arange(len(logits)), chosen.astype(int)]
        entropy -= (np.exp(logits) * logits).sum(1)
    return logp, entropy


def loss(learner, flat, batch):
    settings, advantages = learner.settings, batch.advantages
    logp, entropy = scores(learner, flat, batch.observations, batch.actions, batch.masks)
    if settings.normalize_advantage and len(advantages) > 1:
        advantages = (advantages - advantages.mean()) / (advantages.std(ddof=1) + 1e-8)
    ratio, clip = np.exp(logp - batch.logp), settings.clip_range
    policy = -np.minimum(ratio * advantages, ratio.clip(1 - clip, 1 + clip) * advantages).mean()
    values = network(learner, flat, "critic", batch.observations)[:, 0]
    errors = (values - batch.returns) ** 2
    if (limit := settings.clip_range_vf) is not None:
        clamped = (values.clip(batch.values - limit, batch.values + limit) - batch.returns) ** 2
        errors = clamped if settings.clip_mode == "clamp" else np.maximum(errors, clamped)
    return policy - settings.ent_coef * np.mean(entropy) + settings.vf_coef * errors.mean()


def expected_update(learner, experience, order):
    settings, flat = learner.settings, learner.state.parameters.astype(float)
    first, second, steps = np.zeros((3, len(flat)))
    critic = np.zeros(len(flat), bool)
    for name, view in learner.architecture.views(critic).items():
        view[:] = name.startswith("critic")
    groups = [(critic | ~critic, settings.learning_rate, settings.n_epochs, settings.max_grad_norm)]
    if settings.critic_learning_rate:
        own = settings.critic_learning_rate, settings.critic_n_epochs, settings.critic_max_grad_norm
        groups = [(~critic, *groups[0][1:]), (critic, *own)]
    for epoch, rows in enumerate(order):
        for start in range(0, len(rows), settings.batch_size):
            batch = Experience(
                *(x if x is None else x[rows[start : start + settings.batch_size]] for x in experience)
            )
            nudges = 1e-7 * np.eye(len(flat))
            gradient = (
                np.array([loss(learner, flat + h, batch) - loss(learner, flat - h, batch) for h in nudges])
                / 2e-7
            )
            for part, rate, epochs, max_norm in groups:
                if epoch < epochs:
                    g = gradient[part] * min(
                        1, (max_norm or np.inf) / (np.linalg.norm(gradient[part]) + 1e-6)
                    )
                    steps[part] += 1
                    first[part], second[part] = (
                        0.9 * first[part] + 0.1 * g,
                        0.999 * second[part] + 0.001 * g * g,
                    )
                    spread = np.sqrt(second / (1 - 0.999 ** np.maximum(steps, 1))) + 1e-5
                    flat[part] -= rate * (first / (1 - 0.9 ** np.maximum(steps, 1)) / spread)[part]
    return flat, first


def prepare(head, samples=21, inputs=3, masked=False, **settings):
    rng = np.random.default_rng(5)
    settings = Settings(
        **BASE | {"net_arch": {"pi": [4, 3], "vf": [3]}, "batch_size": 10, "n_epochs": 2} | settings
    )
    learner = Learner(Architecture.of(settings, inputs, *HEADS[head]), settings)
    learner.state.parameters[:] += rng.normal(0, 0.2, learner.state.parameters.shape).astype(np.float32)
    observations, masks = rng.standard_normal((samples, inputs)), None
    if masked:
        masks = rng.random((samples, sum(HEADS[head][1]))) < 0.6
        masks[:, [0, -1]] = True
    actions, logp = learner.act(learner.state, observations, False, masks)
    off_policy, drift, advantages, returns = rng.standard_normal((4, samples))
    values = learner.values(observations) + 0.3 * drift
    return learner, Experience(
        observations, actions, logp + 0.2 * off_policy, values, advantages, returns, masks
    )


def check_update(head, **settings):
    learner, experience = prepare(head, **settings)
    rows, before = np.arange(len(experience.logp)), learner.state.parameters.copy()
    epochs = max(learner.settings.n_epochs, learner.settings.critic_n_epochs or 0)
    parameters, first = expected_update(learner, experience, learner.shuffle(rows, epochs))
    state, stats = learner.update(experience, rows)
    assert stats.clip_fraction > 0.1 and np.abs(parameters - before).max() > 5e-4
    np.testing.assert_allclose(state.first, first, atol=2e-6, rtol=1e-5)
    np.testing.assert_allclose(state.parameters, parameters, atol=2e-6)
    np.testing.assert_array_equal(learner.state.parameters, before)
    return state


@pytest.mark.parametrize(("head", "activation"), list(zip(HEADS, ACTIVATIONS, strict=True)))
def test_an_update_is_adam_on_the_loss(level, head, activation):
    assert check_update(head, activation=activation).steps == (6, 6)


@pytest.mark.parametrize(
    "settings",
    [
        {"masked": True},
        {"max_grad_norm": None, "vf_coef": 2.0, "ent_coef": 0.3},
        {"normalize_advantage": False},
        {"clip_range_vf": 0.2, "clip_mode": "max"},
        {"clip_range_vf": 0.2, "clip_mode": "clamp"},
        {"net_arch": (), "inputs": 19},
        {"batch_size": 1000},
    ],
    ids=str,
)
def test_options(settings):
    check_update("choices", **settings)


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_critic_with_its_own_optimiser(epochs):
    state = check_update(
        "gaussian", critic_learning_rate=2e-3, critic_n_epochs=epochs, critic_max_grad_norm=0.1
    )
    assert state.steps == (6, 3 * epochs)


@pytest.mark.parametrize(("settings", "critic_steps"), [({}, 0), ({"critic_n_epochs": 3}, 9)])
def test_target_kl_stops_before_the_step_and_spares_a_separate_critic(settings, critic_steps):
    learner, experience = prepare("discrete", target_kl=1e-4, **settings)
    state, stats = learner.update(experience, np.arange(21))
    assert stats.stopped_early and stats.approx_kl > 1.5e-4 and state.steps == (0, critic_steps)
    before, after = (learner.architecture.views(one.parameters) for one in (learner.state, state))
    assert {name[:6] for name in before if (before[name] != after[name]).any()} == (
        {"critic"} if critic_steps else set()
    )


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_acting_agrees_with_the_oracle_and_ignores_the_batch(level, head, activation):
    learner, experience = prepare(head, samples=70, inputs=37, activation=activation, net_arch=(19, 35))
    flat, observations = learner.state.parameters, experience.observations
    noise = learner.architecture.noise(np.random.default_rng(0), 70)
    actions, logp = learner.model.act(flat, observations, noise, None)
    np.testing.assert_allclose(logp, scores(learner, flat, observations, actions, None)[0], atol=1e-4)
    np.testing.assert_allclose(
        learner.values(observations), network(learner, flat, "critic", observations)[:, 0], atol=1e-4
    )
    assert learner.model.act(flat, observations[40:41], noise[40:41], None)[1] == logp[40]


@pytest.mark.parametrize("head", HEADS)
def test_samples_follow_the_distribution(head):
    learner, experience = prepare(head)
    flat, observations = learner.state.parameters, np.tile(experience.observations[:1], (40_000, 1))
    actions, logp = learner.act(learner.state, observations, False, None)
    best, best_logp = learner.act(learner.state, observations[:1], True, None)
    assert best_logp >= logp.max()
    if head == "gaussian":
        np.testing.assert_allclose(actions.mean(0), best[0], atol=0.03)
        np.testing.assert_allclose(
            actions.std(0), np.exp(learner.architecture.views(flat)["log_std"]), rtol=0.02
        )
    else:
        _, first, counts = np.unique(actions, axis=0, return_index=True, return_counts=True)
        assert len(counts) == np.prod(HEADS[head][1])
        np.testing.assert_allclose(counts / 40_000, np.exp(logp[first]), atol=0.01)


def test_the_first_weights_are_orthogonal():
    architecture = Architecture(5, ((8, 8), (3,)), "tanh", 2, None)
    tensors = architecture.views(architecture.initial(np.random.default_rng(0), -0.5))
    gains = {"actor.0": 2**0.5, "actor.1": 2**0.5, "actor.2": 0.01, "critic.0": 2**0.5, "critic.1": 1}
    for name, gain in gains.items():
        np.testing.assert_allclose(
            np.linalg.svd(tensors[f"{name}.weight"], compute_uv=False), gain, rtol=1e-5
        )
        assert not tensors[f"{name}.bias"].any()
    assert tensors["log_std"].tolist() == [-0.5, -0.5]


def test_threads_do_not_change_the_bits(set_num_threads):
    learner, experience = prepare("gaussian", samples=1000, net_arch=(64, 64), batch_size=64, n_epochs=5)
    states = []
    for threads in 1, 2, 2:
        set_num_threads(threads)
        states.append(learner.update(experience, np.arange(1000))[0])
    assert len({b"".join(flat.tobytes() for flat in state[:3]) for state in states}) == 1


def test_divergence_is_an_error():
    learner, experience = prepare("gaussian", learning_rate=1e30)
    with pytest.raises(ValueError, match=r"diverged.*learning_rate"):
        learner.update(experience, np.arange(21))


def test_a_long_update_lets_other_threads_run_and_ctrl_c_through():
    learner, experience = prepare(
        "gaussian", samples=256, net_arch=(512, 512), batch_size=256, n_epochs=20_000
    )
    timer, started = threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]), time.monotonic()
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        learner.update(experience, np.arange(256))
    timer.join()
    assert time.monotonic() - started < 60  # the whole update takes several minutes
