"""`Agent`: learning from pushed trajectories."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from ppo_core import Agent, BufferFullError, linear
from toy_envs import tensors, weights


def push(agent, observations, rewards=None, **arguments):
    actions, logp, _ = agent.act(observations, action_mask=arguments.get("action_masks"))
    rewards = np.equal(actions, 1) if rewards is None else rewards
    agent.add_experience(
        observations, actions, rewards, **{"logp": logp, "terminated": np.ones(len(logp))} | arguments
    )


@pytest.mark.parametrize("seed", [0, 1])
def test_the_routing_example_reaches_90_percent(seed):
    example = runpy.run_path(Path(__file__).parents[1] / "examples" / "routing.py")
    assert example["SIZE"] == 768 and example["main"](seed) >= 0.9


def test_decisions_are_python_values_or_arrays(rng):
    agent, observations = Agent(3, ["a", "b", "c"], seed=0), rng.normal(size=(50, 3))
    batch, one = agent.act(observations, deterministic=True), agent.act(observations[7], deterministic=True)
    assert [type(field) for field in one] == [str, float, float]
    assert one == tuple(field[7] for field in batch)
    assert type(Agent(3, 2).act([0, 0, 0]).action) is int
    masked = agent.act(observations, action_mask=np.tile([1, 0, 1], (50, 1)))
    assert set(masked.action) == {"a", "c"}
    np.testing.assert_allclose(masked.logp, np.log(0.5), atol=0.05)


def test_trajectories_bootstrap_from_their_own_last_observation():
    agent = Agent(1, 2, gamma=0.5, gae_lambda=1.0)
    tensors(agent)["critic.0.weight"][:] = 1  # V(x) = x
    push(agent, [[1], [2], [3]], [1, 10, 100], terminated=[1, 0, 0], last_observation=[40])
    push(agent, [[5], [6]], [2, 4], terminated=[0, 1])
    returns = agent._experience(agent._buffer[0].join(agent._buffer)).returns
    assert returns.tolist() == [1, 10 + 120 / 2, 100 + 40 / 2, 2 + 4 / 2, 4]


def test_updates_wait_for_a_minibatch_and_take_everything(rng):
    agent = Agent(3, 2, batch_size=8, max_buffer=12, seed=0)
    push(agent, rng.normal(size=(7, 3)))
    assert agent.update() is None
    with pytest.raises(BufferFullError, match="7 steps wait, and 6 more would pass max_buffer, 12"):
        push(agent, rng.normal(size=(6, 3)))
    push(agent, rng.normal(size=(5, 3)), action_masks=np.tile([0, 1], (5, 1)))
    assert agent.stats().buffer_size == 12
    result, stats = agent.update(), agent.stats()
    assert (result.samples, stats.update_count, stats.buffer_size) == (12, 1, 0)
    assert stats.mean_loss == pytest.approx(
        result.policy_loss - 0.01 * result.entropy + 0.5 * result.value_loss
    )
    assert 0.3 < result.entropy < 0.5  # only the seven unmasked steps have any


def test_the_given_logp_is_what_the_ratio_divides_by():
    agent = Agent(1, 2, batch_size=4, n_epochs=1, target_kl=None)
    push(agent, np.zeros((4, 1)), logp=np.log([0.25] * 4))
    assert agent.update().approx_kl == pytest.approx(2 - 1 - np.log(2), rel=1e-5)


def test_the_buffer_holds_copies(rng):
    agent, observations = Agent(3, 2), rng.standard_normal((64, 3), np.float32)
    push(agent, observations)
    observations[:] = np.nan
    assert np.isfinite(agent.update().loss)


def test_a_failed_update_keeps_the_weights_and_the_buffer():
    agent = Agent(1, 2, batch_size=2, seed=0)
    push(agent, np.ones((2, 1)), [3e38, -3e38])
    before = weights(agent)
    with pytest.raises(ValueError, match="diverged"):
        agent.update()
    assert agent.stats().buffer_size == 2 and (weights(agent) == before).all()
    agent.clear()
    assert agent.update() is None


def test_saving_keeps_what_waits(tmp_path, rng):
    agent, observations = Agent(3, 4, net_arch=(5,), batch_size=8), rng.normal(size=(20, 3))
    push(agent, observations)
    agent.update()
    push(agent, observations, terminated=np.zeros(20), last_observation=observations[0])
    agent.save(tmp_path / "agent")
    loaded = Agent.load(tmp_path / "agent")
    assert loaded.stats() == agent.stats()
    for one in agent, loaded:
        push(one, observations)
    assert loaded.update() == agent.update()
    np.testing.assert_array_equal(weights(loaded), weights(agent))


def test_threads_lose_no_step(tmp_path):
    agent = Agent(16, 2, net_arch=(32,), batch_size=16, learning_rate=3e-3, seed=0)

    def work(seed):
        rng, learned = np.random.default_rng(seed), []
        for i in range(60):
            push(agent, rng.normal(size=(5, 16)))
            if result := agent.update():
                learned.append(result.samples)
            if i % 20 == 0:
                agent.save(tmp_path / "agent")
        return learned

    with ThreadPoolExecutor(4) as pool:
        learned = [samples for part in pool.map(work, range(4)) for samples in part]
    assert sum(learned) + agent.stats().buffer_size == 4 * 60 * 5
    assert agent.stats().update_count == len(learned) >= Agent.load(tmp_path / "agent").stats().update_count
    assert agent.act(np.zeros(16), deterministic=True).action == 1


def test_an_update_blocks_no_other_method(rng, monkeypatch):
    agent, observations = Agent(3, 2), rng.normal(size=(64, 3))
    push(agent, observations)
    update = agent._learner.update

    def slow_update(*arguments):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(push, agent, observations[:9]).result(timeout=30)
        return update(*arguments)

    monkeypatch.setattr(agent._learner, "update", slow_update)
    assert (agent.update().samples, agent.stats().buffer_size) == (64, 9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": [1.0, 2.0]}, r"observations has shape \(2,\)"),
        ({"observations": [[0.0], [1e39]]}, r"observations\[1, 0\] is 1e\+39"),
        ({"actions": ["a", "z"]}, r"actions\[1\] is 'z'"),
        ({"actions": [0, 2]}, r"actions\[1\] is 2"),
        ({"actions": [0.5, 1]}, r"actions\[0\] is 0.5"),
        ({"rewards": [1.0]}, "rewards has shape"),
        ({"rewards": [1.0, np.nan]}, r"rewards\[1\] is nan"),
        ({"logp": [0.5, 0.5]}, r"logp\[0\] is 0.5"),
        ({"terminated": True}, "terminated has shape"),
        ({"terminated": [1, 2]}, r"terminated\[1\] is 2, but must be 0 or 1"),
        ({"terminated": [1, 0]}, "last_observation is needed"),
        ({"last_observation": [0.0]}, "last_observation would be ignored"),
        ({"action_masks": [[1, 1], [1, 0]]}, r"actions\[1\] is one that action_masks forbids"),
    ],
)
def test_bad_experience_is_refused_whole(change, message):
    agent = Agent(1, ["a", "b"])
    good = {
        "observations": [[0.0], [1.0]],
        "actions": ["a", "b"],
        "rewards": [0, 1],
        "logp": [-1, -1],
        "terminated": [1, 1],
    }
    with pytest.raises(ValueError, match=message):
        agent.add_experience(**good | change)
    agent.add_experience(**good)
    assert agent.stats().buffer_size == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observation_size": 0}, "observation_size"),
        ({"actions": ["a", "a"]}, "different names"),
        ({"actions": "ab"}, "actions"),
        ({"max_buffer": 10}, "less than batch_size"),
        ({"learning_rate": linear(1e-3)}, "learning_rate must be a number"),
    ],
)
def test_bad_settings(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Agent(**{"observation_size": 2, "actions": 2} | change)
