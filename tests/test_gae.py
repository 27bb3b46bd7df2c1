"""`gae` and `discounted_returns`."""

import itertools

import numpy as np
import oracles
import pytest
import samples
from harness import assert_same, refused
from samples import KERNELS, LENGTHS, THREADED, WIDTHS, without

both = pytest.mark.parametrize("kernel", ["gae", "discounted_returns"])
masks = pytest.mark.parametrize("masked", [False, True], ids=["unmasked", "masked"])

# A long series is scanned in blocks of 65,536 steps, or of 4096 when it is wide.
LONG = [
    *[(steps,) for steps in (65_535, 65_536, 65_537, THREADED - 1, THREADED, THREADED + 65_537)],
    (2 * 65_536 + 1, 3),
    (32_769, 8),
    (16_385, 17),
    *[(steps, 64) for steps in (4095, 4096, 4097, 8193)],
    (4097, 600),
    (8, 65_537),
    (1, THREADED + 1),
]


def zeros(*shape):
    return {"rewards": np.zeros(shape), "values": np.zeros(shape)}


@both
@masks
def test_lengths(backend, rng, kernel, masked):
    for steps in LENGTHS:
        backend.check(kernel, **KERNELS[kernel](rng, (steps,), masked))


@both
@masks
@pytest.mark.parametrize("width", WIDTHS)
def test_widths(backend, rng, kernel, masked, width):
    for steps in (1, 2, 15, 16, 17, 129, 1025 if width < 600 else 257):
        backend.check(kernel, **KERNELS[kernel](rng, (steps, width), masked))


def test_every_width_around_a_vector(backend, rng):
    for width in LENGTHS:
        backend.check("gae", **samples.gae(rng, (5, width), endings=0.2))


@both
@masks
@pytest.mark.parametrize("width", range(2, 10))
def test_a_few_series_share_a_vector(backend, rng, kernel, masked, width):
    """The steps end at each lane of a vector, in the first tile and in the second."""
    for steps in (*range(1, 10), *range(1024 // width - 2, 1024 // width + 7)):
        backend.check(kernel, **KERNELS[kernel](rng, (steps, width), masked))


@pytest.mark.large
@pytest.mark.parametrize("shape", [(THREADED + 65_537,), (65_537, 4), (4097, 65), (8, 65_537)], ids=str)
def test_long_rollouts(backend, rng, shape):
    backend.check("gae", **samples.gae(rng, shape, endings=0.002))


@pytest.mark.large
@pytest.mark.parametrize("shape", LONG, ids=str)
def test_an_undiscounted_carry_crosses_every_block(backend, rng, shape):
    """Small integers add exactly in any order, and nothing decays to hide a lost carry."""
    rewards, values = rng.integers(-3, 4, (2, *shape), np.int8).astype(backend.dtype)
    expected = np.cumsum(rewards[::-1], axis=0)[::-1] + 5
    result = backend.run("gae", rewards=rewards, values=values, last_value=5.0, gamma=1.0, gae_lambda=1.0)
    assert np.array_equal(result.returns, expected)
    assert np.array_equal(result.advantages, expected - values)
    assert np.array_equal(
        backend.run("discounted_returns", rewards=rewards, last_value=5.0, gamma=1.0), expected
    )


@pytest.mark.large
@pytest.mark.parametrize(("shape", "block"), [((5 * 65_536,), 65_536), ((5 * 4096, 16), 4096)], ids=str)
def test_gaps_and_endings_at_block_edges(backend, rng, shape, block):
    """The next live value is carried over whole masked blocks; an ending cuts the carry on either side."""
    live, terminated = np.ones(shape, bool), np.zeros(shape, bool)
    live[block - 3 : 3 * block + 2] = live[-block // 2 :] = False
    terminated[[4 * block - 1, 4 * block]] = True
    rewards, values = (samples.junk(x, live) for x in rng.normal(size=(2, *shape)))
    backend.check("gae", rewards=rewards, values=values, mask=live, terminated=terminated, last_value=2.0)


@both
@pytest.mark.parametrize("time_axis", [0, 1, 2, -1, -2, -3])
def test_time_axis(backend, rng, kernel, time_axis):
    call = KERNELS[kernel](rng, (37, 3, 18))
    call["gamma"] = samples.junk(rng.random((37, 3, 18)), call["mask"])
    call = samples.each_array(lambda x: np.moveaxis(x, 0, time_axis).copy() if x.ndim == 3 else x, call)
    backend.check(kernel, **call, time_axis=time_axis)


@pytest.mark.large
@pytest.mark.parametrize("shape", [(65_537, 4), (17, 20_001)], ids=str)
def test_long_rollouts_with_time_last(backend, rng, shape):
    call = samples.each_array(lambda x: x.T.copy(), samples.gae(rng, shape, endings=0.002))
    backend.check("gae", **call, time_axis=-1)


@pytest.mark.parametrize(("shape", "time_axis"), [((40,), 0), ((40, 19), 0), ((19, 40), 1), ((3, 40, 5), 1)])
def test_an_extra_value_is_the_bootstrap(backend, rng, shape, time_axis):
    longer = tuple(size + (axis == time_axis) for axis, size in enumerate(shape))
    call = {"rewards": rng.normal(size=shape), "values": rng.normal(size=longer), "time_axis": time_axis}
    backend.check("gae", **call)
    backend.check("gae", **call, terminated=rng.random(shape) < 0.1)


@pytest.mark.parametrize(("gamma", "gae_lambda"), list(itertools.product([0.0, 0.5, 1.0], repeat=2)))
def test_discounts_at_their_limits(backend, rng, gamma, gae_lambda):
    for shape in ((300,), (300, 17)):
        backend.check("gae", **samples.gae(rng, shape), gamma=gamma, gae_lambda=gae_lambda)


@both
def test_a_discount_for_each_step(backend, rng, kernel):
    for shape in ((1100,), (70, 3), (70, 17)):
        call = KERNELS[kernel](rng, shape)
        gamma = rng.choice([0.0, 0.3, 0.9, 1.0], shape)
        backend.check(kernel, **call, gamma=samples.junk(gamma, call["mask"]))


@both
def test_each_optional_argument(backend, rng, kernel):
    call = without(KERNELS[kernel](rng, (50, 9), masked=False), "last_value")
    plain = without(call, "terminated", "truncated", "final_values")
    backend.check(kernel, **plain)
    backend.check(kernel, **plain, mask=rng.random((50, 9)) < 0.7)
    backend.check(kernel, **plain, last_value=3)
    backend.check(kernel, **plain, terminated=call["terminated"], last_value=-2.5)
    backend.check(kernel, **plain, truncated=call["truncated"], final_values=plain["rewards"], last_value=0.0)
    backend.check(kernel, **plain, truncated=np.zeros((50, 9), bool), last_value=1.0)
    call["terminated"][-1] = True
    backend.check(kernel, **call)


def test_terminated_wins_over_truncated(backend):
    flags = {"terminated": [1], "truncated": [1], "final_values": np.array([np.nan])}
    assert backend.run("gae", rewards=np.array([3.0]), values=np.array([1.0]), **flags).advantages == [2]


def test_lambda_one_is_the_monte_carlo_return(backend, rng):
    call = samples.gae(rng, (200, 5))
    expected, scale = oracles.gae(**backend.cast(call), gae_lambda=1.0)["returns"]
    backend.assert_close(backend.run("gae", **call, gae_lambda=1.0).returns, expected, scale)
    backend.assert_close(backend.run("discounted_returns", **without(call, "values")), expected, scale)


def test_an_exact_critic_has_no_advantage(backend, rng):
    call = samples.discounted_returns(rng, (200, 5))
    values, scale = oracles.discounted_returns(**backend.cast(call))[""]
    assert call["truncated"].any()
    backend.assert_close(backend.run("gae", **call, values=values).advantages, np.zeros((200, 5)), scale)


def test_filler_steps_of_next_step_autoreset_change_nothing(backend, rng):
    steps = 400
    terminated, truncated, live = np.zeros(steps, bool), np.zeros(steps, bool), np.ones(steps, bool)
    terminated[[7, 100, 398]] = truncated[[9, 63, 255]] = True
    live[1:] = ~(terminated | truncated)[:-1]
    values = rng.normal(size=steps + 1)
    call = {"rewards": rng.normal(size=steps), "terminated": terminated, "truncated": truncated}
    call["final_values"] = values[1:]
    result = backend.run("gae", **call, values=values, mask=live)
    real_steps = backend.cast(samples.each_array(lambda x: x[live], call | {"values": values[:-1]}))
    backend.assert_close(result.advantages[live], *oracles.gae(**real_steps)["advantages"])
    assert not result.advantages[~live].any()


def test_a_huge_episode_does_not_leak_into_the_one_before(backend):
    rewards = np.where(np.arange(3000) < 1500, 1.0, 1e30)
    terminated = np.isin(np.arange(3000), [1499, 2999])
    backend.check("discounted_returns", rewards=rewards, terminated=terminated, gamma=0.75)


def test_a_carry_that_decays_to_nothing(backend):
    rewards = np.zeros(5000)
    rewards[-1] = 1.0
    result = backend.run("discounted_returns", rewards=rewards, gamma=0.5)
    assert np.array_equal(result[-100:], 0.5 ** np.arange(100)[::-1])
    assert not result[:3000].any()


def fault_in(steps, bootstrap):
    """The word that a refusal of these (live, ended) steps must contain; None if they are sound."""
    open_episode = False
    for live, ended in steps:
        if not live and ended and open_episode:
            return "mask"
        open_episode = not ended if live else open_episode
    if open_episode and bootstrap == "none":
        return "last_value"
    return "mask" if open_episode and bootstrap == "extra value" and not steps[-1][0] else None


@pytest.mark.parametrize("bootstrap", ["none", "last_value", "extra value"])
@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_every_pattern_of_mask_and_flag(backend, rng, flag, bootstrap):
    for steps in itertools.product(itertools.product([False, True], repeat=2), repeat=3):
        mask, ended = np.array(steps).T
        call = {"rewards": rng.normal(size=3), "values": rng.normal(size=3 + (bootstrap == "extra value"))}
        call |= {"mask": mask, flag: ended}
        call |= {"final_values": rng.normal(size=3)} if flag == "truncated" else {}
        call |= {"last_value": 7.0} if bootstrap == "last_value" else {}
        if fault_in(steps, bootstrap) is None:
            backend.check("gae", **call)
        else:
            with refused("last_value" if fault_in(steps, bootstrap) == "last_value" else "mask"):
                backend.run("gae", **call)


@both
@pytest.mark.parametrize(
    "shape", [(6, 1), (6, 19), pytest.param((THREADED + 9, 1), marks=pytest.mark.large)], ids=str
)
class TestSilentWrongAnswersAreRefused:
    """Only the last column is at fault."""

    @pytest.fixture
    def call(self, kernel, shape):
        terminated = np.zeros(shape, bool)
        terminated[-1] = True
        call = zeros(*shape) | {"terminated": terminated, "mask": np.ones(shape, bool)}
        return call if kernel == "gae" else without(call, "values")

    def test_truncation_without_final_values(self, backend, kernel, shape, call):
        truncated = np.zeros(shape, bool)
        truncated[2, -1] = True
        with refused("final_values"):
            backend.run(kernel, **call, truncated=truncated)

    def test_unfinished_episode_without_a_bootstrap(self, backend, kernel, call):
        call["terminated"][-1, -1] = False
        with refused("last_value"):
            backend.run(kernel, **call)

    def test_unfinished_episode_before_padding(self, backend, kernel, call):
        call["terminated"][-1, -1] = call["mask"][2:, -1] = False
        with refused("last_value"):
            backend.run(kernel, **call)

    def test_ending_under_the_mask(self, backend, kernel, call):
        call["mask"][2:-1, -1], call["terminated"][-2, -1] = False, True
        with refused("mask"):
            backend.run(kernel, **call)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"values": np.zeros((5, 3)), "last_value": 0.0}, ["last_value", "values"]),
        ({"values": np.zeros((6, 3))}, ["values", (6, 3), (4, 3)]),
        ({"values": np.zeros((5, 2))}, ["values", (5, 2), (4, 3)]),
        ({"values": np.zeros(4)}, ["values", (4,), (4, 3)]),
        ({"last_value": np.zeros(4)}, ["last_value", (4,), 3]),
        ({"last_value": np.zeros((1, 3))}, ["last_value", (1, 3)]),
        ({"last_value": np.nan}, ["last_value"]),
        ({"last_value": np.array([0, np.inf, 0])}, ["last_value[1]"]),
        ({"values": np.array([[0, 0, 0]] * 4 + [[0, 0, np.nan]])}, ["values[4, 2]"]),
        ({"final_values": np.zeros((4, 3))}, ["final_values", "truncated"]),
        ({"gamma": np.full(3, 0.5)}, ["gamma", (3,), (4, 3)]),
        ({"gamma": np.eye(4, 3, -1) * 1.5}, ["gamma[1, 0]"]),
        ({"gamma": np.eye(4, 3, 1) * -0.5}, ["gamma[0, 1]"]),
        ({"gamma": np.full((4, 3), np.nan)}, ["gamma[0, 0]"]),
        ({"time_axis": 2}, ["time_axis"]),
        ({"time_axis": -3}, ["time_axis"]),
        (zeros(), ["rewards"]),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_refusals(backend, change, words):
    with refused(*words):
        backend.run("gae", **zeros(4, 3) | change)


def test_estimates_unpack(backend, rng):
    result = backend.run("gae", **samples.gae(rng, (5, 2)))
    advantages, returns = result
    assert isinstance(result, tuple)
    assert_same(advantages, result.advantages)
    assert_same(returns, result.returns)
