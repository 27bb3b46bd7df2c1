"""Memory that cannot be allocated is a `MemoryError`, and a refused call keeps none."""

import gc
import json
from contextlib import suppress

import numpy as np
import pytest
from functions import FUNCTIONS
from harness import linux_only, run_python, run_script
from samples import each_array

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


@pytest.mark.parametrize(
    "call",
    [
        "wide_agent().update",
        "partial(ppo_core.Agent(1, 2, net_arch=(2,)).act, np.ones((SIZE, 1), np.float32))",
        "partial(pickle.dumps, ppo_core.RunningStats(SIZE))",
        "partial(ppo_core.RunningStats().__setstate__, ppo_core.RunningStats(SIZE).__reduce__()[2])",
    ],
)
def test_each_large_allocation_of_an_object_may_fail(call):
    from stress.scarcity import ENVIRONMENT

    script = f"""
        import pickle
        from functools import partial

        import numpy as np
        import ppo_core
        from stress.scarcity import SIZE, in_child

        def wide_agent():
            agent, ones = ppo_core.Agent(SIZE // 32, 2, net_arch=(32,), batch_size=2), np.ones(2)
            agent.add_experience(np.ones((2, SIZE // 32)), [0, 1], [0, 1], logp=-ones, terminated=ones)
            return agent

        print(in_child({call}, {{}}, must_succeed=True))
    """
    assert run_script(script, **ENVIRONMENT) == ""


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_refused_call_leaves_no_cycle_to_hold_its_arguments(name, rng):
    function = FUNCTIONS[name]
    call = each_array(lambda x: np.full(x.shape, np.inf), function.sample(rng, (6, 4)))
    gc.disable()
    try:
        for _ in range(2):  # the first call may import a module
            gc.collect(0)
            with suppress(ValueError, TypeError):
                function.run(**call)
        assert gc.collect(0) == 0
    finally:
        gc.enable()
