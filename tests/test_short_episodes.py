"""One episode in plain arrays with no options takes a short cut, which must change nothing but the time."""

import numpy as np
import oracles
import ppo_core
import pytest
from harness import refused
from ppo_core.compat import stateset
from samples import LENGTHS


@pytest.fixture
def episode(cpu, rng):
    return dict(zip(["rewards", "values"], cpu.array(rng.normal(size=(2, 40))), strict=True))


@pytest.mark.parametrize("extra", [0, 1])
@pytest.mark.parametrize(
    "rates", [{}, {"gamma": 1.0, "gae_lambda": 0.0}, {"gamma": 0, "gae_lambda": 1}], ids=str
)
def test_lengths(cpu, rng, extra, rates):
    for steps in (steps for steps in LENGTHS if steps < 2000):
        call = cpu.cast({"rewards": rng.normal(size=steps), "values": rng.normal(size=steps + extra)})
        expected = oracles.gae(**call, **rates)
        result = ppo_core.gae(**call, **rates)
        cpu.compare(result, expected)
        assert type(result) is ppo_core.Estimates
        assert result.advantages.dtype == result.returns.dtype == cpu.dtype
        advantages = stateset.compute_gae(**call, **rates)
        cpu.assert_close(advantages.astype(cpu.dtype), *expected["advantages"])
        assert advantages.dtype == np.float64


@pytest.mark.parametrize("wide", ["rewards", "values"])
def test_one_float64_array_widens_the_results(cpu, episode, wide):
    call = {name: x.astype(np.float64 if name == wide else np.float32) for name, x in episode.items()}
    result = ppo_core.gae(**call)
    assert result.returns.dtype == np.float64
    np.testing.assert_allclose(result.returns, oracles.gae(**call)["returns"].value, atol=1e-12)


@pytest.mark.parametrize("function", [ppo_core.gae, stateset.compute_gae])
class TestRefusals:
    @pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
    @pytest.mark.parametrize("gamma", [0.0, 0.99])
    def test_a_bad_value(self, function, episode, bad, gamma):
        episode["values"] = np.append(episode["values"], episode["values"][0])
        for name, x in episode.items():
            for i in range(len(x)):
                with refused(f"{name}[{i}]"):
                    function(**episode | {name: np.where(np.arange(len(x)) == i, bad, x)}, gamma=gamma)

    @pytest.mark.parametrize("name", ["gamma", "gae_lambda"])
    @pytest.mark.parametrize("rate", [-0.1, 1.1, np.nan])
    def test_a_rate_out_of_range(self, function, episode, name, rate):
        with refused(name):
            function(**episode, **{name: rate})

    @pytest.mark.parametrize("steps", [39, 42])
    def test_values_of_another_length(self, function, cpu, episode, steps):
        with refused("values", steps):
            function(episode["rewards"], np.zeros(steps, cpu.dtype))


def test_an_overflow_is_refused_and_a_huge_result_is_not(cpu):
    largest, zeros = np.finfo(cpu.dtype).max, np.zeros(2, cpu.dtype)
    assert ppo_core.gae(cpu.array([largest, 0]), zeros).returns[0] == largest
    with refused("overflow"):
        ppo_core.gae(cpu.array([largest, largest]), zeros)
