"""`ppo_core.torch` with tensors that are not on the CPU, against the same calls on the CPU.

The CUDA cases are skipped without a card. torch's lazy tensors are another device that every machine has.
"""

import functools

import ppo_core.torch as rl
import pytest
import torch
from parity.torch_calls import DIFFERENTIABLE, calls, fields, gradients

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@functools.cache
def start_lazy_tensors():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()


@pytest.fixture(params=[pytest.param("cuda", marks=needs_cuda), "lazy"])
def device(request):
    if request.param == "lazy":
        start_lazy_tensors()
    return torch.device(request.param, 0)


def assert_moved(ours, on_cpu, device):
    assert ours.keys() == on_cpu.keys()
    for name, expected in on_cpu.items():
        if isinstance(expected, torch.Tensor):
            assert ours[name].device == device, name
            torch.testing.assert_close(ours[name].cpu(), expected, rtol=0, atol=0)
        else:
            assert ours[name] == expected, name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_results_come_back_to_the_device(device, dtype):
    on_cpu = calls(dtype)
    for name, call in calls(dtype, device).items():
        function = getattr(rl, name)
        assert_moved(fields(function(**call)), fields(function(**on_cpu[name])), device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_come_back_to_the_device(device, name, dtype):
    function = getattr(rl, name)
    ours, on_cpu = (gradients(function, calls(dtype, place)[name]) for place in (device, "cpu"))
    assert_moved(ours, on_cpu, device)


def test_cpu_tensors_may_be_among_them(device):
    call, on_cpu = calls(torch.float32, device)["kl_estimate"], calls(torch.float32)["kl_estimate"]
    ours = gradients(rl.kl_estimate, on_cpu | {"logp": call["logp"]})
    assert (ours["logp"].device, ours["ref_logp"].device.type) == (device, "cpu")
    torch.testing.assert_close(ours["logp"].cpu(), -ours["ref_logp"])


def test_running_stats(device):
    stats, x = rl.RunningStats(), torch.tensor([1.0, 3.0]).to(device)
    stats.update(x)
    assert_moved({"x": stats.normalize(x, eps=0.0)}, {"x": torch.tensor([-1.0, 1.0])}, device)


def test_a_bad_value_is_named(device):
    with pytest.raises(ValueError, match=r"x\[1\]"):
        rl.whiten(torch.tensor([0.0, torch.nan]).to(device))


@needs_cuda
def test_two_devices_are_refused():
    start_lazy_tensors()
    with pytest.raises(ValueError, match="ref_logp is on lazy:0, but logp is on cuda:0"):
        rl.kl_estimate(torch.zeros(2).to("cuda:0"), torch.zeros(2).to("lazy:0"))


@needs_cuda
@pytest.mark.parametrize("autocast", [False, True])
def test_a_model_on_a_side_stream_gets_the_gradient_that_torch_gives(autocast):
    torch.manual_seed(0)
    with torch.cuda.stream(torch.cuda.Stream()):
        model, states = torch.nn.Linear(64, 5000, device="cuda"), torch.randn(8, 33, 64, device="cuda")
        tokens, advantages = torch.randint(5000, (8, 32), device="cuda"), torch.randn(8, 1, device="cuda")
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            logits = model(states)[:, :-1]
            logp = rl.token_logprobs(logits, tokens).logp
            old_logp = logp.detach() + 0.3 * torch.randn_like(logp)
            loss = rl.policy_loss(logp, old_logp, advantages).loss
        ratio = (logits.float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0] - old_logp).exp()
        expected = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        ours, theirs = (torch.autograd.grad(x, model.weight, retain_graph=True)[0] for x in (loss, expected))
        torch.testing.assert_close(loss, expected, rtol=0, atol=1e-5)
        assert (ours - theirs).norm() < (1e-2 if autocast else 1e-5) * theirs.norm()
