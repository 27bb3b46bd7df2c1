"""Long stretches that are all live or all masked, and small log-ratios, for which the CPU has short cuts."""

import numpy as np
import oracles
import pytest
import samples
from harness import assert_same, position, refused
from samples import junk, per_row, per_token

LENGTH = 2200
EDGES = [0, 1, 15, 16, 31, 32, 63, 64, 65, 127, 128, 129, 1000, 1023, 1024, 1025, 2048, LENGTH - 1, LENGTH]


def stretches(rng):
    """Rows with one stretch of live tokens, with two, and with none."""
    edges, at = np.sort(rng.choice(EDGES, (4, 24, 1)), axis=0), np.arange(LENGTH)
    mask = (edges[0] <= at) & (at < edges[3])
    mask[12:] &= ((at < edges[1]) | (edges[2] <= at))[12:]
    mask[0], mask[1] = True, False
    return oracles.Rows(mask.shape, mask)


def drifted(rng, rows):
    """Log-ratios that are small but for a few. Row means keep clear of every multiple of 1e-4."""
    drift = np.log(1 + 0.01 * (rng.integers(-25, 26, rows.shape) + 0.5))
    drift[rng.random(rows.shape) < 0.003] = -1.5
    wanted = 1e-4 * (rng.integers(-8, 8, len(rows.lengths)) + 0.5)
    old_logp = -rng.exponential(size=rows.shape)
    by_token = {"logp": junk(old_logp + drift, rows.live), "old_logp": junk(old_logp, rows.live)}
    by_row = by_token | {"logp": by_token["logp"] + rows.repeat(wanted - rows.means(drift))}
    return {"policy_loss": by_token | {"mask": rows.live}, "gspo_loss": by_row | {"mask": rows.live}}


@pytest.mark.parametrize("rewards", [per_token, per_row])
def test_token_gae(cpu, rng, rewards):
    rows = stretches(rng)
    call = {"rewards": rewards(rng, rows), "values": per_token(rng, rows), "mask": rows.live}
    for gamma, gae_lambda in ((1.0, 1.0), (0.99, 0.95), (0.9, 0.0), (1e-80, 0.5)):
        cpu.check("token_gae", **call, gamma=gamma, gae_lambda=gae_lambda, last_value=1.5)
    cpu.check("token_gae", **call, gae_lambda=0.5, returns_lambda=1.0)


@pytest.mark.parametrize("kernel", ["policy_loss", "gspo_loss"])
@pytest.mark.parametrize("advantages", [per_token, per_row])
def test_policy_losses(cpu, rng, kernel, advantages):
    rows = stretches(rng)
    call = drifted(rng, rows)[kernel] | {"advantages": advantages(rng, rows)}
    cpu.check(kernel, **call)
    cpu.check(kernel, **call, entropy=per_token(rng, rows), ent_coef=0.1)


@pytest.mark.parametrize(
    "options",
    [
        {"dual_clip": 1.0002},
        {"objective": "sapo"},
        {"objective": "cispo"},
        {"reduction": "token_mean"},
        {"reduction": "seq_sum", "total_rows": 50},
        {"reduction": "prompt_mean", "group_size": 4},
    ],
    ids=str,
)
def test_gspo_with_one_term_a_row(cpu, rng, options):
    rows = stretches(rng)
    call = drifted(rng, rows)["gspo_loss"] | {"advantages": per_row(rng, rows), "weights": per_row(rng, rows)}
    cpu.check("gspo_loss", **call, **options)
    for layout in ((1100, 3), [0, 1, 40, 1100, 3, 0]):
        call = samples.KERNELS["gspo_loss"](rng, layout, advantages=per_row, weights=per_row, kl=False)
        cpu.check(
            "gspo_loss", **call, **(options | {"group_size": 2} if "group_size" in options else options)
        )


def test_log_ratios_whose_sum_float32_cannot_hold(cpu):
    ratios = cpu.run("gspo_ratios", logp=np.full((1, 256), -3e38), old_logp=np.zeros((1, 256)))
    np.testing.assert_allclose(ratios, np.exp(-20), rtol=1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [(0, 0), (0, 70), (0, 1023), (0, LENGTH - 1)], ids=str)
def test_a_bad_value_inside_a_stretch(cpu, rng, bad, place):
    rows = stretches(rng)
    calls = {kernel: call | {"advantages": per_row(rng, rows)} for kernel, call in drifted(rng, rows).items()}
    calls["token_gae"] = {"rewards": per_token(rng, rows), "values": per_token(rng, rows), "mask": rows.live}
    for kernel, call in calls.items():
        for name in call.keys() - {"mask"}:
            spoiled, index = call[name].copy(), place[: call[name].ndim]
            spoiled[index] = bad
            with refused(position(name, index)):
                cpu.run(kernel, **call | {name: spoiled})


@pytest.mark.parametrize("gap", [8.0, 15.3, 16.0, 16.7, 17.3, 18.0])
def test_one_logit_far_above_many_equal_ones(cpu, gap):
    """Each small weight is about one rounding of the sum that it is added to."""
    places = [0, 40, 2048, 4100]
    logits = np.zeros((4, 4224))
    logits[np.arange(4), places] = gap
    cpu.check("token_logprobs", logits=logits, tokens=np.array(places))


@pytest.mark.parametrize("rise", [0.3, 0.999, 1.001])
def test_a_later_logit_just_above_the_peak(cpu, rise):
    logits = np.full((2, 4224), -30.0)
    logits[:, 5], logits[0, 3000], logits[1, 2048:] = 0, rise, rise
    call = {"logits": logits, "tokens": np.array([3000, 5])}
    cpu.check("token_logprobs", **call)
    cpu.check("token_logprobs_grad", **call, grad_logp=np.ones(2), grad_entropy=np.ones(2))


@pytest.mark.parametrize("shape", [(2, 2), (3, 100), (100, 3), (32, 64), (65, 97), (600, 500)], ids=str)
@pytest.mark.parametrize("dtype", ["f2", "f4", ">f4", "f8"])
def test_transposed_arrays(cpu, rng, shape, dtype):
    call = {"values": rng.normal(size=shape).astype(dtype), "returns": rng.normal(size=shape).astype(dtype)}
    call = cpu.cast(call | {"mask": rng.random(shape) < 0.8})
    expected = cpu.run("value_loss", **call)
    for form in (np.asfortranarray, lambda x: np.asfortranarray(np.vstack([x, x])[:, ::-1])[: len(x), ::-1]):
        assert_same(cpu.run("value_loss", **samples.each_array(form, call)), expected)
