"""Inputs and results of more than 2^31 elements, in under 10 GB."""

import math
import resource

import numpy as np
import ppo_core

ROWS, WIDTH = (1 << 15) + 1, 1 << 16
SIZE = ROWS * WIDTH


def repeated(values):
    """`[ROWS, WIDTH]` from one row or one column, in no memory."""
    return np.broadcast_to(values, (ROWS, WIDTH))


def close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=0)


def strided(out):
    """The last row starts at element 2^31, and differs from all the others."""
    wave = np.resize(np.array([-1, 1], np.float32), WIDTH)
    last = (np.arange(ROWS) == ROWS - 1)[:, None]
    x, zeros = repeated(wave), repeated(np.zeros(WIDTH, np.float32))

    ppo_core.whiten(x, out=out)
    close(out[[0, -1]], [wave, wave])
    yield "whiten"
    ppo_core.group_advantages(x[:, ::-1], ddof=0, out=out)
    close(out[[0, -1]], [-wave, -wave])
    yield "group_advantages"
    ppo_core.discounted_returns(x, gamma=1.0, out=out)
    close(out[[0, -1]], [ROWS * wave, wave])
    yield "discounted_returns"
    advantages = np.where(last, 3, 1).astype(np.float32)
    result = ppo_core.policy_loss(zeros, zeros, advantages, repeated(np.ones(WIDTH, bool)), out=out)
    assert result.count == SIZE
    close([result.loss, out[0, 0], out[-1, -1]], [-(ROWS + 2) / ROWS, -1 / SIZE, -3 / SIZE])
    yield "policy_loss"

    # A real array from here on: contiguous, as one packed batch, and as twice as many 16-bit logits.
    out[:], out[-1] = 0, 2
    flat = out.reshape(-1)
    close(ppo_core.gspo_ratios(flat, flat, lengths=[SIZE - 1, 1]), [1, 1])
    close(ppo_core.gspo_ratios(out, zeros)[[0, -2, -1]], [1, 1, math.exp(2)])
    yield "gspo_ratios"
    stats = ppo_core.RunningStats()
    stats.update(flat)
    assert stats.count == SIZE
    close(stats.mean, 2 / ROWS)
    yield "RunningStats"
    logits = out.view(np.float16)
    logits[-1], logits[-1, -1] = 0, 9
    logp = ppo_core.token_logprobs(logits, np.full(ROWS, 2 * WIDTH - 1)).logp
    close(logp[[0, -1]], [-math.log(2 * WIDTH), 9 - math.log(2 * WIDTH - 1 + math.exp(9))])
    yield "token_logprobs (2^32 float16 logits)"
    flat[-1] = np.nan
    with np.testing.assert_raises_regex(ValueError, rf"batch\[{SIZE - 1}\]"):
        stats.update(flat)
    yield "the index of a NaN"


def main():
    checked = list(strided(np.empty((ROWS, WIDTH), np.float32)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return f"{SIZE:,} elements, right in {', '.join(checked)}; peak memory {peak:.1f} GB"
