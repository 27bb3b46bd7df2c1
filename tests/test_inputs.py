"""Every kernel takes any layout, container and element type, and follows the rules of precision."""

import numpy as np
import oracles
import ppo_core
import pytest
import samples
from harness import as_out, assert_same, fields, large_results, refused
from samples import FLAGS, KERNELS, each_array
from tensors import BFloat16Tensor, CudaTensor, Exporter, Tensor, TensorThatRequiresGrad

pytestmark = pytest.mark.parametrize("kernel", KERNELS)

SHAPE = (67, 19)  # more than one tile
GRADIENTS = {
    "policy_loss": {"grad": "logp"},
    "gspo_loss": {"grad": "logp"},
    "value_loss": {"grad": "values"},
    "gaussian_policy_loss": {"grad_mean": "mean", "grad_log_std": "log_std"},
    "categorical_policy_loss": {"grad": "logits"},
    "token_logprobs_grad": {"": "logits"},
}


@pytest.fixture
def call(rng, kernel):
    return KERNELS[kernel](rng, SHAPE)


def at_byte_offset(x, offset):
    """A copy of `x` that starts `offset` bytes past a cache line. The bytes around it are 0xFF: NaN."""
    memory = np.full(x.nbytes + 256, 0xFF, np.uint8)
    start = 64 + -memory.ctypes.data % 64 + offset
    copy = memory[start : start + x.nbytes].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def record_field(x):
    """A copy of `x` whose strides are not multiples of its item size."""
    records = np.zeros(x.shape, [("tag", np.uint8), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


FORMS = {
    "strided": lambda x: np.repeat(x, 3, axis=-1)[..., ::3],
    "every other": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "padded rows": lambda x: np.concatenate([x, x], axis=-1)[..., : x.shape[-1]],
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "Fortran": np.asfortranarray,
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": lambda x: at_byte_offset(x, 1),
    "record field": record_field,
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "subclass": lambda x: x.view(np.recarray),
    "__array__": Tensor,
    "DLPack": Exporter,
    "strided DLPack": lambda x: Exporter(np.asfortranarray(x)),
}


def test_forms_of_array(backend, kernel, call):
    call = backend.cast(call)
    expected = backend.run(kernel, **call)
    for form in FORMS.values():
        assert_same(backend.run(kernel, **each_array(form, call)), expected)


def test_a_different_form_for_each_argument(backend, rng, kernel, call):
    call = backend.cast(call)
    expected = backend.run(kernel, **call)
    for _ in range(5):
        assert_same(
            backend.run(kernel, **each_array(lambda x: FORMS[rng.choice(list(FORMS))](x), call)), expected
        )


@pytest.mark.large
def test_large_strided_arrays(backend, rng, kernel):
    call = backend.cast(KERNELS[kernel](rng, (4100, 65)))
    assert_same(backend.run(kernel, **each_array(np.asfortranarray, call)), backend.run(kernel, **call))


@pytest.mark.parametrize("shape", [(15, 16), (16, 33), (81, 48), (130, 7)], ids=str)
def test_transposed_arrays_of_each_item_size(cpu, rng, kernel, shape):
    """They are turned over in squares of 4 to 16, and the rest an element at a time."""
    call = cpu.cast(KERNELS[kernel](rng, shape))
    for dtype in "u1", ">i2", "f4", "i8":
        typed = call | {name: call[name].astype(dtype) for name in FLAGS if name in call}
        function = getattr(ppo_core, kernel)
        assert_same(function(**each_array(np.asfortranarray, typed)), function(**call))


def test_offsets_within_a_cache_line(backend, kernel, call):
    """Inputs and outputs start at each offset, and nothing is written outside the outputs."""
    call = backend.cast(call)
    expected = backend.run(kernel, **call)
    for offset in range(16):
        out = [at_byte_offset(x + 1, (5 * offset % 16) * x.itemsize % 64) for x in large_results(expected)]
        moved = each_array(lambda x, offset=offset: at_byte_offset(x, offset * x.itemsize % 64), call)
        assert_same(backend.run(kernel, **moved, out=as_out(out)), expected)
        for array in out:
            array.view(np.uint8)[...] = 0xFF
            assert (array.base == 0xFF).all()


def test_zero_strides(backend, rng, kernel):
    def first_row(x):
        return np.broadcast_to(x[:1], x.shape)

    call = samples.without(KERNELS[kernel](rng, SHAPE), "last_value")
    call = each_array(first_row, backend.cast(call)) | ({"last_value": 1.0} if "truncated" in call else {})
    assert_same(backend.run(kernel, **call), backend.run(kernel, **each_array(np.ascontiguousarray, call)))


def test_inputs_are_not_changed(backend, kernel, call):
    call = backend.cast(call)
    before = {name: x.tobytes() for name, x in samples.arrays(call).items()}
    result = backend.run(kernel, **call)
    for name, x in samples.arrays(call).items():
        assert x.tobytes() == before[name]
        assert not any(np.shares_memory(x, array) for array in large_results(result))


def test_types_of_mask_and_flag(backend, kernel, call):
    """They take no part in the precision, so float64 ones suit the GPU too."""
    call = backend.cast(call)
    expected = backend.run(kernel, **call)
    forms = [lambda x, dtype=dtype: x.astype(dtype) for dtype in ("i1", "u1", ">i2", "i8", "f2", "f4", "f8")]
    forms += [
        lambda x: (x.astype(np.uint8) * 2).view(bool),
        lambda x: np.where(x, 1.0, -0.0),
        np.ndarray.tolist,
    ]
    for form in forms:
        flags = {name: form(call[name]) for name in FLAGS if name in call}
        assert_same(getattr(ppo_core, kernel)(**call | flags, device=backend.device), expected)


def test_lists_follow_the_float_arrays(backend, kernel, call):
    call = backend.cast(call)
    expected = backend.run(kernel, **call)
    for name, kept in samples.floats(call).items():
        assert_same(backend.run(kernel, **each_array(np.ndarray.tolist, call) | {name: kept}), expected)


def test_lists_and_integers_alone_take_the_widest_precision(backend, kernel, call):
    whole = {name: np.where(samples.used(x), x, 0).round() for name, x in samples.floats(call).items()}
    widest = np.float32 if backend.device == "gpu" else np.float64
    function = getattr(ppo_core, kernel)
    expected = function(**call | each_array(lambda x: x.astype(widest), whole), device=backend.device)
    for form in (np.ndarray.tolist, lambda x: x.astype(np.int64), lambda x: x.astype(np.int16)):
        assert_same(function(**call | each_array(form, whole), device=backend.device), expected)


def test_numpy_scalars_take_no_part(backend, kernel, call):
    if "last_value" in call:
        call |= {"last_value": 0.5, "gamma": 0.75}
    scalars = {name: np.float64(value) for name, value in call.items() if isinstance(value, float)}
    assert_same(backend.run(kernel, **call | scalars), backend.run(kernel, **call))


def test_float16_counts_as_float32(backend, kernel, call):
    with np.errstate(over="ignore"):
        halves = each_array(lambda x: x.astype(np.float16), samples.floats(call))
    expected = backend.run(kernel, **call | each_array(lambda x: x.astype(np.float32), halves))
    assert_same(backend.run(kernel, **call | halves), expected)
    assert large_results(expected)[0].dtype == np.float32


@pytest.mark.parametrize("order", ["C", "F"])
def test_bfloat16_counts_as_float32(backend, kernel, call, order):
    def truncated(x):
        return (x.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)

    floats = each_array(truncated, samples.floats(call))
    tensors = each_array(lambda x: BFloat16Tensor.of(x, order), floats)
    assert_same(backend.run(kernel, **call | tensors), backend.run(kernel, **call | floats))


def test_one_float64_array_widens_all_but_other_gradients(kernel, call):
    narrow = call | each_array(lambda x: x.astype(np.float32), samples.floats(call))
    for wide, array in samples.floats(call).items():
        mixed = narrow | {wide: array}
        expected = getattr(oracles, kernel)(**mixed)
        for name, value in samples.arrays(fields(getattr(ppo_core, kernel)(**mixed))).items():
            dtype = np.float64 if GRADIENTS.get(kernel, {}).get(name, wide) == wide else np.float32
            assert value.dtype == dtype, f"{name} with a float64 {wide}"
            error = abs(value - expected[name].value)
            assert (error <= 32 * np.finfo(dtype).eps * expected[name].scale).all()


def test_the_gpu_refuses_float64(gpu, kernel, call):
    for name, array in samples.floats(call).items():
        with refused(name, "float32", error=TypeError):
            getattr(ppo_core, kernel)(**gpu.cast(call) | {name: array}, device="gpu")


@pytest.mark.parametrize(
    ("form", "advice"),
    [
        (np.ma.masked_array, "mask"),
        (CudaTensor, "cpu"),
        (TensorThatRequiresGrad, "detach"),
        (lambda x: x.astype(np.complex64), "complex"),
        (lambda x: x.astype(str), ""),
    ],
    ids=["masked array", "another device", "requires grad", "complex", "strings"],
)
def test_refused_types(kernel, call, form, advice):
    for name, array in samples.arrays(call).items():
        with refused(name, advice, error=TypeError):
            getattr(ppo_core, kernel)(**call | {name: form(array)})


def test_ragged_lists(kernel, call):
    with pytest.raises((TypeError, ValueError)):
        getattr(ppo_core, kernel)(**call | {next(iter(samples.floats(call))): [[1.0, 2.0], [3.0]]})


def test_mismatched_shapes(backend, rng, kernel):
    call = KERNELS[kernel](rng, (7, 5))
    arrays = samples.arrays(call)
    for name, x in arrays.items() if len(arrays) > 1 else [("rewards", call["rewards"][None, None])]:
        for wrong in (x[:-2], x[None]):
            with refused(name, wrong.shape):
                backend.run(kernel, **call | {name: wrong})


def test_empty_input(backend, rng, kernel):
    has_actions = kernel.startswith(("gaussian", "categorical", "token_logprobs"))
    for shape in [(0, 3)] if has_actions else [(0, 3), (3, 0), (0, 0)]:
        result = backend.check(kernel, **KERNELS[kernel](rng, shape))
        assert getattr(result, "loss", 0) == 0
