"""`ppo_core.compat.stateset`, in terms of the other oracles."""

import numpy as np

from .advantages import gae, group_advantages
from .common import Expected, _kept
from .losses import clipped_surrogate
from .rewards import clip_rewards
from .stats import running_stats, summarize


def compute_group_advantages(rewards, baseline_type, normalize):
    options = {"eps": 1e-8, "ddof": 0} if normalize else {"baseline": baseline_type, "scale": "none"}
    return {"": Expected(*map(np.ravel, group_advantages(rewards, **options)[""]))}


def compute_gae(rewards, values, gamma=0.99, gae_lambda=0.95):
    return {"": gae(rewards, values, gamma=gamma, gae_lambda=gae_lambda)["advantages"]}


def batch_compute_gae(all_rewards, all_values, gamma=0.99, gae_lambda=0.95):
    episodes = zip(all_rewards, all_values, strict=True)
    return {i: compute_gae(*episode, gamma, gae_lambda)[""] for i, episode in enumerate(episodes)}


def normalize_rewards(rewards):
    stats = running_stats(rewards, rewards)
    return dict(enumerate(stats[name] for name in ("normalized", "mean", "var", "count")))


def clip_rewards_py(rewards, min_val, max_val):
    return clip_rewards(rewards, low=min_val, high=max_val)


def compute_gspo_importance_ratios(log_probs_new, log_probs_old, sequence_lengths):
    live = np.asarray(sequence_lengths) > 0
    means = (_kept(live, log_probs_new) - _kept(live, log_probs_old)) / np.where(live, sequence_lengths, 1)
    return {"": Expected(np.exp(means), np.exp(means) * (1 + abs(means)))}


def apply_gspo_clipping(ratios, advantages, clip_left=3e-4, clip_right=4e-4):
    return clipped_surrogate(ratios, advantages, clip_low=clip_left, clip_high=clip_right)


def compute_ppo_surrogate(ratios, advantages, clip_epsilon=0.2):
    return clipped_surrogate(ratios, advantages, clip=clip_epsilon)


def compute_reward_statistics(rewards):
    summary = summarize(rewards, ddof=0)
    return {
        name: summary[name] for name in ("mean", "std", "min", "max", "median", *["count"][: len(rewards)])
    }
