"""Runs verl's launcher and configuration, with a task runner that takes only the advantage step.

The rest of verl's trainer needs GPUs. The argument is the setting that opts in.
"""

import os
import sys
import warnings

import hydra
import ray
from verl.trainer.main_ppo import run_ppo

LAUNCHER = os.getpid()
LOCAL = [
    "ray_kwargs.ray_init.num_cpus=1",
    "+ray_kwargs.ray_init.address=local",
    "+ray_kwargs.ray_init.include_dashboard=false",
    "+ray_kwargs.ray_init.object_store_memory=100000000",
]


@ray.remote
class TaskRunner:
    def run(self, config):
        import torch
        from verl import DataProto
        from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories

        assert os.getpid() != LAUNCHER
        data = DataProto.from_dict(
            {
                "token_level_rewards": torch.tensor([[0.0, 1.0, 0.0]]),
                "values": torch.tensor([[0.5, 0.25, 9.0]]),
                "response_mask": torch.tensor([[1, 1, 0]]),
            }
        )
        data = compute_advantage_for_multi_trajectories(data, ["a_0_0"], "gae", config=config.algorithm)
        # verl's own function leaves the value, 9, at the masked token.
        assert data.batch["returns"].tolist() == [[1, 1, 0]], data.batch["returns"]


def launch(*settings):
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        run_ppo(hydra.compose("ppo_trainer", [*LOCAL, *settings]), TaskRunner)


def main():
    launch(sys.argv[1])
    assert "ppo_core" not in sys.modules

    from ppo_core.integrations import verl

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        verl.enable()
    assert any("Ray is running already" in str(warning.message) for warning in caught)
    verl.disable()
    ray.shutdown()

    verl.enable()
    launch()
    ray.shutdown()


if __name__ == "__main__":
    main()
