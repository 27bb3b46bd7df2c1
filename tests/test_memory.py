"""A result or working memory that cannot be allocated is a `MemoryError`, not the end of the process."""

import json

import pytest
from functions import FUNCTIONS
from harness import linux_only, run_python, run_script

pytestmark = linux_only


@pytest.fixture(scope="module")
def faults():
    from stress.scarcity import ENVIRONMENT  # it needs Linux

    return dict(map(json.loads, run_python("-m", "stress.scarcity", **ENVIRONMENT).splitlines()))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_large_allocation_may_fail(faults, name):
    assert faults[name] == []


@pytest.mark.parametrize(
    "call",
    [
        "ppo_core.whiten(huge)",
        "ppo_core.RunningStats(2**40)",
        "ppo_core.RunningStats.from_moments(huge, huge, 1)",
        "ppo_core.summarize([1.0], quantiles=huge)",
        "ppo_core.Agent(2**14, 2, net_arch=(2**14,))",
        "ppo_core.Agent(1, 2).act(huge[:, None])",
    ],
)
def test_other_sizes_that_a_caller_chooses(call):
    script = f"""
        import numpy as np
        import ppo_core
        from stress.scarcity import allow

        huge = np.broadcast_to(0.5, 2**27)
        allow(2**28)
        try:
            {call}
        except MemoryError:
            print(ppo_core.whiten([1.0, 1.0]))
    """
    assert run_script(script) == "[0. 0.]"
