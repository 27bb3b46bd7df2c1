from collections.abc import Sequence
from typing import Any, Literal, NoReturn, Protocol, TypeAlias, final
from uuid import UUID

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._batch_plan import BatchPlan
from ._choices import Baseline, Missing, Normalize, Objective, Scale
from ._results import (
    CategoricalPolicyLoss,
    ClippedGrads,
    Estimates,
    Floats,
    GaussianPolicyLoss,
    GroupStats,
    ImportanceWeights,
    LogProbs,
    PolicyLoss,
    SamplerGap,
    Summary,
    ValueLoss,
)
from .gpu import Adapter

class _DLPack(Protocol):
    def __dlpack__(self) -> Any: ...

_Array: TypeAlias = ArrayLike | _DLPack | GpuArray
_Ids: TypeAlias = _Array | Sequence[UUID] | Sequence[tuple[Any, ...]]
_Out: TypeAlias = Floats | GpuArray
_Pair: TypeAlias = tuple[_Out, _Out]
_Device: TypeAlias = Literal["cpu", "gpu"]
_Kl: TypeAlias = Literal["k1", "k2", "k3", "abs", "k1+", "k3+"]
_Nan: TypeAlias = Literal["raise", "skip"]
_MaskedRewards: TypeAlias = Literal["ignore", "carry"]
_Level: TypeAlias = Literal["token", "sequence"]
_Reduction: TypeAlias = Literal["token_mean", "seq_mean", "seq_sum", "prompt_mean", "sum"]

__version__: str

class DeviceError(RuntimeError): ...

@final
class GpuArray:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def adapter(self) -> Adapter: ...
    def numpy(self) -> NDArray[Any]: ...
    def reshape(self, *shape: int | Sequence[int]) -> GpuArray: ...
    def __len__(self) -> int: ...
    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn: ...

def set_num_threads(n: int) -> None: ...
def get_num_threads() -> int: ...
def set_cache_limit(n_bytes: int) -> None: ...
def get_cache_limit() -> int: ...
def empty_cache() -> int: ...
def info() -> dict[str, Any]: ...
def _gpu_available() -> bool: ...
def _gpu_adapters() -> list[Adapter]: ...
def _gpu_use(adapter: str) -> Adapter: ...
def _gpu_array(x: _Array, adapter: str | None) -> GpuArray: ...
def _gpu_synchronize() -> None: ...
def _gpu_empty_cache() -> None: ...
def _gpu_counters() -> dict[str, int]: ...
def _gpu_lose() -> None: ...
def _gpu_copy(x: GpuArray, by_shader: bool) -> GpuArray: ...
def _simd_levels() -> list[str]: ...
def _set_simd(name: str) -> None: ...
def _label_ids(items: list[Any]) -> tuple[NDArray[np.int64], set[type]]: ...

_GROUP_MARKS: list[str]

@final
class _KeptTexts:
    def __new__(
        cls, input_bytes: int, group_bytes: int, prompt_bytes: int, group_size: int | None
    ) -> _KeptTexts: ...
    def rows(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]: ...
    def texts(self, row: int) -> list[tuple[str, str]]: ...

@final
class _RowStream:
    def __new__(
        cls, capsule: object, has_sessions: bool, files: int, first_row: int, kept: _KeptTexts | None
    ) -> _RowStream: ...
    def outputs(self) -> list[tuple[str, str, int]]: ...
    def counts(self) -> list[int]: ...
    def read(self, outputs: list[NDArray[np.uint8]], room: int) -> int | None: ...
    def close(self) -> None: ...

def _number_keys(keys: NDArray[np.uint64]) -> NDArray[np.int64]: ...
def _measure_groups(
    given: dict[str, Any], names: list[str], outcomes: NDArray[np.uint32]
) -> dict[str | tuple[str, str | int], NDArray[np.float64]]: ...
def gae(
    rewards: _Array,
    values: _Array,
    *,
    terminated: _Array | None = None,
    truncated: _Array | None = None,
    last_value: _Array | None = None,
    final_values: _Array | None = None,
    mask: _Array | None = None,
    gamma: _Array = 0.99,
    gae_lambda: _Array = 0.95,
    time_axis: int = 0,
    device: _Device | None = None,
    out: _Pair | None = None,
) -> Estimates: ...
def token_gae(
    rewards: _Array,
    values: _Array,
    mask: _Array | None = None,
    *,
    lengths: _Array | None = None,
    gamma: _Array = 1.0,
    gae_lambda: _Array = 1.0,
    returns_lambda: _Array | None = None,
    last_value: _Array = 0.0,
    masked_rewards: _MaskedRewards = "ignore",
    device: _Device | None = None,
    out: _Pair | None = None,
) -> Estimates: ...
def discounted_returns(
    rewards: _Array,
    *,
    terminated: _Array | None = None,
    truncated: _Array | None = None,
    last_value: _Array | None = None,
    final_values: _Array | None = None,
    mask: _Array | None = None,
    lengths: _Array | None = None,
    gamma: _Array = 0.99,
    time_axis: int = 0,
    device: _Device | None = None,
    out: _Out | None = None,
) -> Floats: ...
def group_advantages(
    rewards: _Array,
    groups: _Ids | None = None,
    *,
    group_size: int | None = None,
    baseline: Baseline = "mean",
    scale: Scale = "group",
    eps: float = 1e-6,
    ddof: int = 1,
    nan: _Nan = "raise",
    tolerance: float = 0.0,
    rollouts: _Ids | None = None,
    device: _Device | None = None,
    out: _Out | None = None,
) -> Floats: ...
def whiten(
    x: _Array,
    mask: _Array | None = None,
    *,
    eps: float = 1e-8,
    ddof: int = 1,
    device: _Device | None = None,
    out: _Out | None = None,
) -> Floats: ...
def gspo_ratios(
    logp: _Array,
    old_logp: _Array,
    mask: _Array | None = None,
    *,
    lengths: _Array | None = None,
    device: _Device | None = None,
    out: _Out | None = None,
) -> Floats: ...
def clipped_surrogate(
    ratios: _Array,
    advantages: _Array,
    *,
    clip: float | None = None,
    clip_low: float | None = None,
    clip_high: float | None = None,
    device: _Device | None = None,
    out: _Out | None = None,
) -> Floats: ...
def kl_estimate(
    logp: _Array,
    ref_logp: _Array,
    mask: _Array | None = None,
    *,
    kind: _Kl = "k3",
    device: _Device | None = None,
    out: _Out | None = None,
) -> Floats: ...
def kl_slope(
    logp: _Array,
    ref_logp: _Array,
    mask: _Array | None = None,
    *,
    kind: _Kl = "k3",
    device: _Device | None = None,
    out: _Out | None = None,
) -> Floats: ...
def policy_loss(
    logp: _Array,
    old_logp: _Array,
    advantages: _Array,
    mask: _Array | None = None,
    *,
    lengths: _Array | None = None,
    objective: Objective = "clip",
    ratio: _Level = "token",
    clip: float | None = None,
    clip_low: float | None = None,
    clip_high: float | None = None,
    dual_clip: float | None = None,
    tau: tuple[float, float] | None = None,
    max_ratio: float | None = None,
    vespo_k: tuple[float, float] | None = None,
    vespo_lambda: tuple[float, float] | None = None,
    weights: _Array | None = None,
    ref_logp: _Array | None = None,
    kl_coef: float = 0.0,
    kl: _Kl = "k3",
    kl_ratio: bool = False,
    kl_weights: _Array | None = None,
    entropy: _Array | None = None,
    ent_coef: float = 0.0,
    reduction: _Reduction = "token_mean",
    total_tokens: float | None = None,
    total_rows: float | None = None,
    total_groups: float | None = None,
    groups: _Ids | None = None,
    group_size: int | None = None,
    loss_scale: float = 1.0,
    device: _Device | None = None,
    out: _Out | None = None,
) -> PolicyLoss: ...
def gspo_loss(
    logp: _Array,
    old_logp: _Array,
    advantages: _Array,
    mask: _Array | None = None,
    *,
    lengths: _Array | None = None,
    objective: Objective = "clip",
    clip: float | None = None,
    clip_low: float | None = None,
    clip_high: float | None = None,
    dual_clip: float | None = None,
    tau: tuple[float, float] | None = None,
    max_ratio: float | None = None,
    vespo_k: tuple[float, float] | None = None,
    vespo_lambda: tuple[float, float] | None = None,
    weights: _Array | None = None,
    ref_logp: _Array | None = None,
    kl_coef: float = 0.0,
    kl: _Kl = "k3",
    kl_ratio: bool = False,
    kl_weights: _Array | None = None,
    entropy: _Array | None = None,
    ent_coef: float = 0.0,
    reduction: _Reduction = "seq_mean",
    total_tokens: float | None = None,
    total_rows: float | None = None,
    total_groups: float | None = None,
    groups: _Ids | None = None,
    group_size: int | None = None,
    loss_scale: float = 1.0,
    device: _Device | None = None,
    out: _Out | None = None,
) -> PolicyLoss: ...
def value_loss(
    values: _Array,
    returns: _Array,
    mask: _Array | None = None,
    *,
    lengths: _Array | None = None,
    old_values: _Array | None = None,
    clip: float | None = None,
    clip_mode: Literal["max", "clamp"] = "max",
    reduction: _Reduction = "token_mean",
    total_tokens: float | None = None,
    total_rows: float | None = None,
    total_groups: float | None = None,
    groups: _Ids | None = None,
    group_size: int | None = None,
    loss_scale: float = 1.0,
    device: _Device | None = None,
    out: _Out | None = None,
) -> ValueLoss: ...
def gaussian_policy_loss(
    mean: _Array,
    log_std: _Array,
    actions: _Array,
    old_logp: _Array,
    advantages: _Array,
    mask: _Array | None = None,
    *,
    clip: float | None = None,
    clip_low: float | None = None,
    clip_high: float | None = None,
    ent_coef: float = 0.0,
    total_tokens: float | None = None,
    total_rows: float | None = None,
    loss_scale: float = 1.0,
    device: _Device | None = None,
    out: _Out | None = None,
) -> GaussianPolicyLoss: ...
def categorical_policy_loss(
    logits: _Array,
    actions: _Array,
    old_logp: _Array,
    advantages: _Array,
    mask: _Array | None = None,
    *,
    clip: float | None = None,
    clip_low: float | None = None,
    clip_high: float | None = None,
    ent_coef: float = 0.0,
    total_tokens: float | None = None,
    total_rows: float | None = None,
    loss_scale: float = 1.0,
    splits: Sequence[int] | None = None,
    device: _Device | None = None,
    out: _Out | None = None,
) -> CategoricalPolicyLoss: ...
def token_logprobs(
    logits: _Array,
    tokens: _Array,
    mask: _Array | None = None,
    *,
    temperature: float = 1.0,
    device: _Device | None = None,
    out: _Pair | None = None,
) -> LogProbs: ...
def token_logprobs_grad(
    logits: _Array,
    tokens: _Array,
    grad_logp: _Array,
    mask: _Array | None = None,
    *,
    grad_entropy: _Array | None = None,
    temperature: float = 1.0,
    device: _Device | None = None,
    out: _Out | None = None,
) -> Floats: ...
def vtrace(
    rewards: _Array,
    values: _Array,
    logp: _Array,
    old_logp: _Array,
    *,
    terminated: _Array | None = None,
    truncated: _Array | None = None,
    last_value: _Array | None = None,
    final_values: _Array | None = None,
    mask: _Array | None = None,
    gamma: _Array = 0.99,
    gae_lambda: float = 1.0,
    rho_max: float | None = 1.0,
    c_max: float | None = 1.0,
    pg_rho_max: float | None = 1.0,
    time_axis: int = 0,
    device: _Device | None = None,
    out: _Pair | None = None,
) -> Estimates: ...
def importance_weights(
    logp: _Array,
    sampler_logp: _Array,
    mask: _Array | None = None,
    *,
    lengths: _Array | None = None,
    level: Literal["token", "sequence", "geometric"] = "token",
    mode: Literal["truncate", "mask"] = "truncate",
    low: float | None = None,
    high: float | None = None,
    nan: _Nan = "raise",
    device: _Device | None = None,
    out: _Out | None = None,
) -> ImportanceWeights: ...
def sampler_gap(
    logp: _Array,
    sampler_logp: _Array,
    mask: _Array | None = None,
    *,
    lengths: _Array | None = None,
    nan: _Nan = "raise",
    device: _Device | None = None,
) -> SamplerGap: ...
def rejection_mask(
    logp: _Array,
    sampler_logp: _Array,
    mask: _Array | None = None,
    *,
    lengths: _Array | None = None,
    kind: Literal["ratio", "k2", "k3", "prob_diff", "binary_kl"] = "ratio",
    level: Literal["token", "seq_sum", "seq_mean", "seq_max"] = "token",
    low: float | None = None,
    high: float | None = None,
    nan: _Nan = "raise",
    device: _Device | None = None,
) -> NDArray[np.bool_]: ...
def plan_batches(
    lengths: _Array,
    *,
    max_tokens: int,
    n_ranks: int = 1,
    keep: _Array | None = None,
    layout: Literal["packed", "padded"] = "packed",
) -> BatchPlan: ...
def token_baseline_advantages(
    rewards: _Array,
    logp: _Array,
    sum_pi_squared: _Array,
    mask: _Array | None = None,
    *,
    groups: _Ids | None = None,
    group_size: int | None = None,
    lengths: _Array | None = None,
    weights: _Array | None = None,
    align: Literal["position", "live"] = "position",
    zero_tail: bool = True,
    eps: float = 1e-8,
    device: _Device | None = None,
    out: _Pair | None = None,
) -> Estimates: ...
def _sum_rows(rewards: _Array, *, out: Floats | None = None) -> Floats: ...
def _measure_rows(mask: _Array, *, out: Floats | None = None) -> Floats: ...
def _fill_rows(
    values: _Array, mask: _Array, measures: _Array | None = None, *, out: Floats | None = None
) -> Floats: ...
def _column_sums(logits: _Array, tokens: _Array, temperature: float) -> Floats: ...
def _column_gradient(logits: _Array, tokens: _Array, temperature: float, whole: _Array) -> Floats: ...
def clip_rewards(
    rewards: _Array,
    mask: _Array | None = None,
    *,
    low: float | None = None,
    high: float | None = None,
    out: Floats | None = None,
) -> Floats: ...
def scale_rewards(
    rewards: _Array,
    mask: _Array | None = None,
    *,
    target: tuple[float, float] | None = None,
    source: tuple[float, float] | None = None,
    out: Floats | None = None,
) -> Floats: ...
def moving_average(
    x: _Array,
    mask: _Array | None = None,
    *,
    decay: float = 0.9,
    initial: _Array | None = None,
    time_axis: int = 0,
    out: Floats | None = None,
) -> Floats: ...
def shape_rewards(
    rewards: _Array,
    potentials: _Array,
    *,
    terminated: _Array | None = None,
    truncated: _Array | None = None,
    last_value: _Array | None = None,
    final_values: _Array | None = None,
    mask: _Array | None = None,
    gamma: _Array = 0.99,
    time_axis: int = 0,
    device: _Device | None = None,
    out: _Out | None = None,
) -> Floats: ...
def combine_rewards(
    rewards: _Array,
    groups: _Ids | None = None,
    *,
    group_size: int | None = None,
    weights: _Array | None = None,
    missing: Missing = "zero",
    rollouts: _Ids | None = None,
    out: Floats | None = None,
) -> Floats: ...
def grader_advantages(
    rewards: _Array,
    groups: _Ids | None = None,
    *,
    group_size: int | None = None,
    weights: _Array | None = None,
    missing: Missing = "zero",
    normalize: Normalize = "sum",
    baseline: Baseline = "mean",
    scale: Scale = "group",
    eps: float = 1e-6,
    ddof: int = 1,
    tolerance: float = 0.0,
    rollouts: _Ids | None = None,
    out: Floats | None = None,
) -> Floats: ...
def overlong_penalty(
    lengths: _Array, *, max_length: int, buffer: int, factor: float = 1.0, out: Floats | None = None
) -> Floats: ...
def kl_penalized_rewards(
    rewards: _Array,
    logp: _Array,
    ref_logp: _Array,
    mask: _Array | None = None,
    *,
    kl_coef: float,
    kind: _Kl = "k1",
    lengths: _Array | None = None,
    masked_rewards: _MaskedRewards = "ignore",
    device: _Device | None = None,
    out: _Out | None = None,
) -> Floats: ...
def summarize(
    x: _Array,
    mask: _Array | None = None,
    *,
    quantiles: ArrayLike | None = None,
    ddof: int = 1,
    nan: _Nan = "raise",
) -> Summary: ...
def group_stats(
    rewards: _Array,
    groups: _Ids | None = None,
    *,
    group_size: int | None = None,
    ddof: int = 1,
    nan: _Nan = "raise",
    tolerance: float = 0.0,
    rollouts: _Ids | None = None,
) -> GroupStats: ...
def pass_at_k(
    rewards: _Array,
    groups: _Ids | None = None,
    *,
    k: int = 1,
    group_size: int | None = None,
    nan: _Nan = "raise",
    rollouts: _Ids | None = None,
    out: Floats | None = None,
) -> Floats: ...
def explained_variance(values: _Array, returns: _Array, mask: _Array | None = None) -> float: ...
def _batch_gae(episodes: list[tuple[Any, Any]], gamma: float, gae_lambda: float) -> list[Floats]: ...
def compute_gae(rewards: _Array, values: _Array, gamma: float = 0.99, gae_lambda: float = 0.95) -> Floats: ...

@final
class RunningStats:
    def __new__(cls, shape: int | Sequence[int] = ()) -> RunningStats: ...
    @staticmethod
    def from_moments(mean: _Array, var: _Array, count: int) -> RunningStats: ...
    def update(self, batch: _Array, mask: _Array | None = None) -> None: ...
    def merge(self, other: RunningStats) -> None: ...
    def normalize(
        self,
        x: _Array,
        *,
        center: bool = True,
        clip: float | None = None,
        eps: float = 1e-8,
        out: Floats | None = None,
    ) -> Floats: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def mean(self) -> Any: ...
    @property
    def var(self) -> Any: ...
    @property
    def count(self) -> int: ...
    def __setstate__(self, state: dict[str, Any]) -> None: ...

_Flat: TypeAlias = NDArray[np.float32]
_Tensor: TypeAlias = tuple[str, str, list[int], bytes]

@final
class _Learner:
    def __new__(
        cls,
        inputs: int,
        width: int,
        choices: Sequence[int] | None,
        settings: str,
        saved: tuple[dict[str, NDArray[Any]], str] | None = None,
        columns: Sequence[Sequence[tuple[int, int]]] | None = None,
    ) -> _Learner: ...
    def save(self) -> tuple[dict[str, NDArray[Any]], str]: ...
    @property
    def seed(self) -> int: ...
    @property
    def updates(self) -> int: ...
    @property
    def timesteps(self) -> int: ...
    @property
    def episodes(self) -> int: ...
    @property
    def recent_means(self) -> tuple[float | None, float | None]: ...
    def act(
        self, observations: _Array, noise: _Array | None, masks: _Array | None
    ) -> tuple[_Flat, _Flat]: ...
    def values(self, observations: _Array) -> _Flat: ...
    def snapshot(self, settings: str) -> _Snapshot: ...
    def learn_from_rollout(
        self, rollout: _Rollout, settings: str, device: str
    ) -> tuple[_Learner, dict[str, Any]]: ...
    def learn_from_experience(
        self, experience: Sequence[_Array | None], late: bool, settings: str, device: str
    ) -> tuple[_Learner, dict[str, Any]]: ...
    def estimate(self, rollout: _Rollout, settings: str) -> list[_Flat]: ...
    def order(self, epoch: int, samples: int) -> list[int]: ...

@final
class _Snapshot:
    def __new__(cls, release: str, data: bytes) -> _Snapshot: ...
    def __getnewargs__(self) -> tuple[str, bytes]: ...

@final
class _Rollout:
    def __new__(cls, release: str, data: bytes) -> _Rollout: ...
    def __getnewargs__(self) -> tuple[str, bytes]: ...
    @staticmethod
    def join(groups: Sequence[_Rollout]) -> _Rollout: ...
    @property
    def samples(self) -> int: ...
    @property
    def episode_returns(self) -> list[float]: ...
    def arrays(self) -> dict[str, NDArray[Any]]: ...

@final
class _Transition:
    GOES_ON: float
    masked: bool
    def __new__(
        cls, count: int, inputs: int, logits: int, plain_shape: Sequence[int] | None
    ) -> _Transition: ...
    @property
    def observations(self) -> NDArray[np.float64]: ...
    @property
    def masks(self) -> NDArray[np.bool_]: ...
    @property
    def live(self) -> NDArray[np.bool_]: ...
    @property
    def rewards(self) -> NDArray[np.float64]: ...
    @property
    def terminated(self) -> NDArray[np.bool_]: ...
    @property
    def truncated(self) -> NDArray[np.bool_]: ...
    @property
    def final_observations(self) -> NDArray[np.float64]: ...
    @property
    def reports(self) -> NDArray[np.float64]: ...
    def put(self, env: int, observation: object, reward: object) -> bool: ...
    def check(self, first: int, step: int, normalized: bool) -> None: ...
    def clear(self) -> None: ...

@final
class _Collector:
    def __new__(
        cls, snapshot: _Snapshot, first: int, transition: _Transition, form: object
    ) -> _Collector: ...
    def begin(self, snapshot: _Snapshot) -> Any: ...
    def advance(self) -> Any: ...
    def finish(self) -> _Rollout: ...

@final
class _Player:
    def __new__(cls, task: _Tasks, max_episode_steps: int | None, first: int, count: int) -> _Player: ...
    def collect(self, snapshot: _Snapshot) -> _Rollout: ...

def _encode_tensors(tensors: list[_Tensor], metadata: dict[str, str]) -> bytes: ...
def _decode_tensors(data: bytes) -> tuple[list[_Tensor], dict[str, str]]: ...

# `ppo_core.nn`. A result is a NumPy array, or a GpuArray if an input is one.
_Activation: TypeAlias = Literal["tanh", "relu", "elu", "gelu"]
_Block: TypeAlias = _Flat | GpuArray
_Input: TypeAlias = _Array | GpuArray

def linear(
    x: _Input,
    weight: _Input,
    bias: _Input | None = None,
    *,
    device: _Device | None = None,
    out: _Block | None = None,
) -> Any: ...
def linear_grad_input(
    grad: _Input, weight: _Input, *, device: _Device | None = None, out: _Block | None = None
) -> Any: ...
def linear_grad_parameters(
    grad: _Input, x: _Input, *, device: _Device | None = None, out: Sequence[_Block] | None = None
) -> tuple[Any, Any]: ...
def activation(
    x: _Input, kind: _Activation, *, device: _Device | None = None, out: _Block | None = None
) -> Any: ...
def activation_grad(
    grad: _Input,
    y: _Input,
    kind: _Activation,
    *,
    x: _Input | None = None,
    device: _Device | None = None,
    out: _Block | None = None,
) -> Any: ...
def scale(x: _Input, factor: float, *, device: _Device | None = None, out: _Block | None = None) -> Any: ...
def gather(x: _Input, rows: _Input, *, device: _Device | None = None, out: _Block | None = None) -> Any: ...
def clip_grad_norm(
    grads: Sequence[_Input],
    max_norm: float,
    *,
    device: _Device | None = None,
    out: Sequence[_Block] | None = None,
) -> ClippedGrads: ...
def adam(
    parameters: _Input,
    grad: _Input,
    first: _Input,
    second: _Input,
    *,
    step: int,
    learning_rate: float = 3e-4,
    betas: tuple[float, float] | None = None,
    eps: float = 1e-5,
    device: _Device | None = None,
    out: Sequence[_Block] | None = None,
) -> tuple[Any, Any, Any]: ...

_Bounds: TypeAlias = list[tuple[float, float]]
_TasksState: TypeAlias = tuple[int, _Bounds, list[tuple[list[float], bool, int]]]

@final
class _Tasks:
    def __new__(cls, name: str, count: int, parameter: float | None, max_steps: int | None) -> _Tasks: ...
    def first_state(self) -> _Bounds: ...
    def reset(self, seed: int, bounds: _Bounds) -> NDArray[np.float32]: ...
    def step(
        self, actions: ArrayLike
    ) -> tuple[NDArray[np.float32], NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_]]: ...
    def step_one(self, action: ArrayLike) -> tuple[NDArray[np.float32], float, bool]: ...
    def snapshot(self) -> _TasksState: ...
    def restore(self, snapshot: _TasksState) -> None: ...
