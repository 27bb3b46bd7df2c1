"""What is particular to the GPU: its limits, and its absence."""

import os

import numpy as np
import oracles
import ppo_core
import pytest
import samples
from harness import linux_only, run_python, run_script
from samples import KERNELS

NO_ADAPTER = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], os.devnull)
LAVAPIPE_BINDING_BYTES = 128 << 20


def kernels_or(*few):
    """Every kernel if PPO_CORE_SLOW_TESTS=1, which takes minutes on a software adapter; else these."""
    return list(KERNELS) if os.environ.get("PPO_CORE_SLOW_TESTS") == "1" else few


def check_repeated(gpu, rng, kernel, size):
    """Checks a batch of at least `size` elements that repeats a small one, whose oracle is cheap.

    Its period is odd, so that an offset which is wrong by a power of two shows.
    """
    shape = (101, 499)
    copies = size // (shape[0] * shape[1]) + 1
    axis = -1 if kernel in samples.ROLLOUTS else 0

    def repeated(x):
        return np.concatenate([x] * copies, axis)

    call = gpu.cast(KERNELS[kernel](rng, shape)) | ({"ddof": 0} if kernel == "whiten" else {})
    expected = getattr(oracles, kernel)(**call)
    result = gpu.run(kernel, **samples.each_array(repeated, call))
    for name, (value, scale) in expected.items():
        got = getattr(result, name) if name else result
        if np.ndim(value) == 0:
            times = copies if name in ("count", "ess") else 1
            gpu.assert_close(got, value * times, scale * times, name)
            continue
        share = 1 / copies if name.startswith("grad") else 1
        for index, part in enumerate(np.split(got, copies, axis)):
            gpu.assert_close(part, value * share, scale * share, f"copy {index} of {name}")


@pytest.mark.parametrize("kernel", kernels_or("discounted_returns", "whiten", "gspo_ratios", "value_loss"))
def test_twenty_million_elements(gpu, rng, kernel):
    """More than 65,535 workgroups of 256, and more than float32 can count."""
    check_repeated(gpu, rng, kernel, 20_000_000)


@pytest.mark.parametrize("kernel", kernels_or("clipped_surrogate"))
def test_an_array_past_one_binding(gpu, rng, kernel):
    check_repeated(gpu, rng, kernel, LAVAPIPE_BINDING_BYTES // 4)


def test_every_kernel_past_a_lowered_binding_limit(gpu):
    """The tests marked `large` have arrays, rows and groups over 1 MiB."""
    selection = ["-m", "large", "-k", str(gpu), "-q", "--tb=short", "-p", "no:cacheprovider"]
    report = run_python("-m", "pytest", *selection, PPO_CORE_GPU_BINDING_BYTES=str(1 << 20))
    assert "passed" in report and "skipped" not in report


def test_a_series_of_a_million_steps(gpu, rng):
    gpu.check("gae", **samples.gae(rng, (1_000_003,), endings=1e-4))


def test_a_million_steps_with_no_decay(gpu):
    """Lavapipe silently ends a loop after 65,535 iterations: here every step counts."""
    expected = np.arange(1_000_003, 0, -1)
    ones = np.ones(1_000_003)
    assert np.array_equal(gpu.run("discounted_returns", rewards=ones, gamma=1.0), expected)
    assert np.array_equal(
        gpu.run("token_gae", rewards=ones[None], values=0 * ones[None]).returns[0], expected
    )


def check_counting(gpu, shape, time_axis):
    """With no decay, each result is a count of the steps to its row's end: any state that is lost shows."""
    ones = np.ones(shape)
    last_value = np.arange(ones.size // shape[time_axis]).reshape(np.delete(shape, time_axis)) % 1000
    expected = np.flip(ones.cumsum(time_axis), time_axis) + np.expand_dims(last_value, time_axis)
    call = {"rewards": ones, "last_value": last_value, "gamma": 1.0, "time_axis": time_axis}
    assert np.array_equal(gpu.run("discounted_returns", **call), expected)


@pytest.mark.large
@pytest.mark.parametrize("width", [1, 3, 4, 36, 70])
@pytest.mark.parametrize(("rows", "steps"), [(700, 3), (90, 16), (70, 37), (9, 128), (5, 1301), (2, 4096)])
def test_scans_whose_spans_meet_rows_in_every_way(gpu, rows, steps, width):
    check_counting(gpu, (rows * (40 // width + 1), steps, width), 1)


@pytest.mark.large
@pytest.mark.parametrize(("shape", "axis"), [((1300, 2501), 1), ((300, 8192), 0), ((200, 8195), 0)])
def test_scans_that_walk_several_tiles(gpu, shape, axis):
    check_counting(gpu, shape, axis)


@pytest.mark.large
def test_packed_rows_that_a_span_looks_ahead_to(gpu, rng):
    lengths = rng.integers(0, 1500, 3000) * (rng.random(3000) < 0.9)
    ones = np.ones(lengths.sum())
    expected = np.repeat(lengths.cumsum(), lengths) - np.arange(len(ones))
    assert np.array_equal(
        gpu.run("token_gae", rewards=ones, values=0 * ones, lengths=lengths).returns, expected
    )


@pytest.mark.parametrize("kernel", ["token_gae", "gspo_ratios", "gspo_loss"])
def test_a_row_of_a_million_tokens(gpu, rng, kernel):
    gpu.check(kernel, **KERNELS[kernel](rng, [5, 1_000_003, 0, 7]))


@pytest.mark.parametrize("baseline", ["mean", "median", "min", "leave_one_out"])
def test_a_group_of_a_hundred_thousand(gpu, rng, baseline):
    """The rewards are sorted, so statistics of a part of the group are far from the whole's."""
    rewards = np.sort(rng.normal(size=100_000))
    gpu.check("group_advantages", rewards=np.stack([rewards, rewards[::-1]]), baseline=baseline)


def test_more_rows_than_workgroups(gpu, rng):
    lengths = rng.integers(0, 4, 300_000).tolist()
    gpu.check("gspo_loss", **samples.gspo_loss(rng, lengths))
    gpu.check("group_advantages", **samples.group_advantages(rng, (70_000, 2)), baseline="median")


def test_info_describes_the_adapter(gpu):
    info = ppo_core.info()
    assert info["gpu_error"] is None
    assert info["gpu"]["name"] and info["gpu"]["backend"]
    assert isinstance(info["gpu"]["software"], bool)
    assert info["gpu"]["software"] or "llvmpipe" not in info["gpu"]["name"]
    report = run_python("-m", "ppo_core", "info")
    assert info["gpu"]["name"] in report
    assert ("software" in report) == info["gpu"]["software"]


@linux_only
def test_no_adapter_is_an_error_and_not_a_fallback():
    script = """
        import numpy as np
        import ppo_core
        import samples
        from harness import Backend, refused

        assert ppo_core.gpu.available() is False
        assert ppo_core.info()["gpu"] is None
        assert issubclass(ppo_core.DeviceError, RuntimeError)
        for kernel, sample in samples.KERNELS.items():
            for shape in ((4, 3), (0, 3)):
                call = sample(np.random.default_rng(0), shape)
                with refused("adapter", error=ppo_core.DeviceError):
                    Backend("gpu", np.float32).run(kernel, **call)
                Backend("cpu", np.float32).check(kernel, **call)
        print(ppo_core.info()["gpu_error"])
    """
    assert "adapter" in run_script(script, **NO_ADAPTER)
    assert ppo_core.__version__ in run_python("-m", "ppo_core", "info", **NO_ADAPTER)


@linux_only
@pytest.mark.parametrize(("required", "outcome"), [(None, "1 skipped"), ("1", "1 error")])
def test_a_missing_adapter_skips_these_tests_unless_required(required, outcome):
    arguments = ["-q", "-p", "no:cacheprovider", "test_gpu.py::test_info_describes_the_adapter"]
    script = f"import pytest; pytest.main({arguments})"
    report = run_script(script, **NO_ADAPTER, PPO_CORE_REQUIRE_GPU=required)
    assert outcome in report and "no GPU adapter" in report


@linux_only
def test_the_device_does_not_survive_fork(gpu):
    script = """
        import os, signal
        import ppo_core

        expected = ppo_core.whiten([1, 2, 3], device="gpu").tolist()
        if os.fork() == 0:
            signal.alarm(60)  # a child that hangs must not outlive the test
            try:
                ppo_core.whiten([1, 2, 3], device="gpu")
            except ppo_core.DeviceError as error:
                print("fork" in str(error), ppo_core.gpu.available(), ppo_core.whiten([1, 1])[0], flush=True)
            os._exit(0)
        print(os.wait()[1], ppo_core.whiten([1, 2, 3], device="gpu").tolist() == expected)
    """
    assert run_script(script).split() == ["True", "False", "0.0", "0", "True"]
