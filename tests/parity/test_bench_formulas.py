"""The torch formulas of `ppo-core bench` compute what the kernels do."""

import pytest
import torch
from ppo_core._bench import formulas, measure
from ppo_core._bench.workloads import WORKLOADS


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.kernel)
def test_a_formula(workload):
    call = workload.call(workload.shape(1 << 14))
    expected = measure._fields(workload.function(**call))
    results = getattr(formulas, workload.kernel.removeprefix("nn."))(
        **measure._each_array(torch.from_numpy, call)
    )
    assert measure._error({name: x.numpy() for name, x in results.items()}, expected) < measure.TOLERANCE
