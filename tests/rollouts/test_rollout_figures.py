"""The report's figures against plain loops: uneven groups in any order, each option and instruction set."""

import math
import random
from statistics import correlation, fmean, stdev

import pytest
from dumps import FLAGS, NAN, column, grpo, report, write_jsonl
from ppo_core.rollouts import _database, _reduce, _samples
from pytest import approx

WEIGHTS = {"correct": 1.0, "style": 0.25, "judge": -0.5}


def random_groups():
    """Their sizes leave vectors partly full, and lie on both sides of that at which repeats are sorted."""
    rng = random.Random(0)

    def group(number, size):
        failing, chance = rng.choice([0, 0, 0.2, 0.7]), rng.choice([0, 0.5, 1])
        scores = {
            "correct": lambda: float(rng.random() < chance),
            "style": rng.choice([lambda: 1.0, lambda: rng.randrange(4096) / 4096]),  # too many for a byte
            "judge": rng.choice([lambda: 0.5, lambda: rng.randrange(4) / 4]),
        }
        return [
            {
                "id": f"q{number}",
                "step": number % 3,
                "response": "aé😀"[: rng.randint(0, 3)] * rng.randint(1, 5),
            }
            | {name: NAN if rng.random() < failing else draw() for name, draw in scores.items()}
            for _ in range(size)
        ]

    return [group(number, rng.choice([1, 2, 3, 8, 8, 8, 8, 8, 17])) for number in range(150)]


GROUPS = random_groups()


def known(values):
    return [value for value in values if not math.isnan(value)]


def scores_that_count(group, missing):
    """Each grader's, and whether each response has a reward."""
    scores = {name: column(group, name) for name in WEIGHTS}
    if missing == "group_mean":
        means = {name: fmean(known(values) or [NAN]) for name, values in scores.items()}
        scores = {name: [means[name] if math.isnan(x) else x for x in scores[name]] for name in scores}
    needed = len(WEIGHTS) if missing == "skip" else 1
    return scores, [len(known(row)) >= needed for row in zip(*scores.values(), strict=True)]


def rewards_and_parts(group, missing, normalize):
    """The advantage is the sum of the graders' parts."""
    scores, counts = scores_that_count(group, missing)

    def counted(values):
        return [value if count else NAN for value, count in zip(values, counts, strict=True)]

    terms = {
        name: counted([0 if math.isnan(x) else WEIGHTS[name] * x for x in scores[name]]) for name in scores
    }
    rewards = [sum(row) for row in zip(*terms.values(), strict=True)]
    if normalize == "each":
        return rewards, {name: [WEIGHTS[name] * x for x in grpo(counted(scores[name]))] for name in scores}
    scale = 1 / (stdev(known(rewards)) + 1e-6) if any(grpo(rewards)) else 0
    return rewards, {
        name: [0 if math.isnan(x) else (x - fmean(known(values))) * scale for x in values]
        for name, values in terms.items()
    }


def best_of(values, k):
    """The value at place i is the highest of C(i, k - 1) draws."""
    return sum(x * math.comb(i, k - 1) for i, x in enumerate(sorted(values))) / math.comb(len(values), k)


def expected(groups, missing, normalize):
    rewards, parts = zip(*(rewards_and_parts(group, missing, normalize) for group in groups), strict=True)
    advantages = [[sum(row) for row in zip(*one.values(), strict=True)] for one in parts]
    is_flat = [max(map(abs, some)) < 1e-9 for some in advantages]
    lengths = [[len(row["response"]) for row in group] for group in groups]
    verdicts = [known(column(group, "correct")) for group in groups]
    scored = [
        [
            (length, advantage)
            for length, advantage, reward in zip(*three, strict=True)
            if not math.isnan(reward)
        ]
        for *three, flat in zip(lengths, advantages, rewards, is_flat, strict=True)
        if not flat
    ]
    responses, power = sum(map(len, groups)), sum(x * x for some in advantages for x in some)

    def at_k(values):
        return {str(k): fmean(best_of(some, k) for some in values if len(some) >= k) for k in (1, 2, 4, 8)}

    def flat_with(verdict):
        return sum(flat and set(some) == {verdict} for flat, some in zip(is_flat, verdicts, strict=True))

    def grader(name):
        given = [known(column(group, name)) for group in groups]
        products = (
            x * y
            for one, some in zip(parts, advantages, strict=True)
            for x, y in zip(one[name], some, strict=True)
        )
        return {
            "missing": 1 - sum(map(len, given)) / responses,
            "partly_missing_groups": sum(0 < len(a) < len(b) for a, b in zip(given, groups, strict=True)),
            "separates": fmean(len(set(some)) > 1 for some in given),
            "advantage_share": sum(products) / power,
            "sole_signal_groups": sum(
                [other for other in one if max(map(abs, one[other])) > 1e-9] == [name] for one in parts
            ),
        }

    return {
        "rows": responses,
        "groups": len(groups),
        "unscored_responses": responses - sum(len(known(some)) for some in rewards),
        "flat_groups": sum(is_flat),
        "all_right_groups": flat_with(1),
        "all_wrong_groups": flat_with(0),
        "mean_reward": fmean(x for some in rewards for x in known(some)),
        "pass_at_k": at_k(verdicts),
        "best_at_k": at_k(list(map(known, rewards))),
        "mean_length": sum(map(sum, lengths)) / responses,
        "wasted_text": sum(sum(some) for some, flat in zip(lengths, is_flat, strict=True) if flat)
        / sum(map(sum, lengths)),
        "length_correlation": fmean(
            correlation(*zip(*pairs, strict=True))
            for pairs in scored
            if len({length for length, _ in pairs}) > 1
        ),
        "repeated_responses": 1 - sum(len(set(column(group, "response"))) for group in groups) / responses,
    }, {name: grader(name) for name in WEIGHTS}


@pytest.mark.parametrize("normalize", ["sum", "each"])
@pytest.mark.parametrize("missing", ["zero", "group_mean", "skip"])
@pytest.mark.parametrize("shuffled", [False, True])
def test_the_figures(tmp_path, monkeypatch, level, shuffled, missing, normalize):
    rows = [row for group in GROUPS for row in group]
    if shuffled:
        random.Random(1).shuffle(rows)
    # Groups span batches, and the columns grow on the way.
    monkeypatch.setattr(_database, "_BATCH_ROWS", 100)
    monkeypatch.setattr(_reduce, "_MOST_EXPECTED_ROWS", 150)
    options = {"group": "id", "graders": WEIGHTS, "missing": missing, "normalize": normalize}
    summary = report(write_jsonl(tmp_path / "a.jsonl", rows), **options)
    for found, groups in (summary, GROUPS), (summary["steps"][1], GROUPS[1::3]):
        figures, graders = expected(groups, missing, normalize)
        for key, value in figures.items():
            assert found[key] == approx(value, abs=1e-9), key
        for name, wanted in graders.items():
            assert {key: found["graders"][name][key] for key in wanted} == approx(wanted, abs=1e-9), name


@pytest.mark.parametrize("batch_rows", [64, 100, 2048])
@pytest.mark.parametrize("distinct", [2, 256, 257, 600])
def test_scores_are_exact_with_or_without_a_byte_for_each(tmp_path, monkeypatch, distinct, batch_rows):
    rng = random.Random(distinct)
    values = [NAN, 0.0, -0.0, 0.1, math.nextafter(0.1, 1), *(rng.gauss(0, 1) for _ in range(600))][:distinct]
    rewards = values + rng.choices(values, k=1000 - distinct)
    groups = [rewards[start : start + 5] for start in range(0, 1000, 5)]
    rows = [{"id": i // 5, "step": i // 5, "reward": reward} for i, reward in enumerate(rewards)]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    monkeypatch.setattr(_database, "_BATCH_ROWS", batch_rows)
    monkeypatch.setattr(_reduce, "_MOST_EXPECTED_ROWS", 10)
    steps = report(path, **FLAGS)["steps"]
    assert column(steps, "unscored_responses") == [5 - len(known(some)) for some in groups]
    assert [step["best_at_k"]["5"] for step in steps] == [
        max(some) if len(known(some)) == 5 else None for some in groups
    ]
    assert column(steps, "mean_reward") == approx(
        [fmean(known(some)) if known(some) else None for some in groups], abs=1e-14
    )


def test_a_score_that_does_not_count_does_not_say_what_is_right(tmp_path):
    scores = {"u_0_0": 9, "u_0_1": 1, "u_1_0": 0}
    rows = [{"input": "p", "output": "x", "score": x, "step": 1, "uid": uid} for uid, x in scores.items()]
    assert report(write_jsonl(tmp_path / "1.jsonl", rows))["pass_at_k"] == {"1": 0.5, "2": 1.0}


def test_large_groups_give_the_same_figures_on_any_number_of_threads(tmp_path, set_num_threads):
    rng, sizes = random.Random(2), [70_000, *[5] * 4000, 30_001]
    groups = [[float(rng.random() < 0.01) for _ in range(size)] for size in sizes]
    path = tmp_path / "a.csv"
    path.write_text("id,reward\n" + "".join(f"{i},{x}\n" for i, some in enumerate(groups) for x in some))
    summaries = []
    for threads in 1, 3:
        set_num_threads(threads)
        summaries.append(report(path, **FLAGS))
    assert summaries[0] == summaries[1]
    large = [(len(some), int(sum(some))) for some in groups if len(some) >= 64]
    chance = fmean(1 - math.comb(size - right, 64) / math.comb(size, 64) for size, right in large)
    assert summaries[0]["pass_at_k"]["64"] == approx(chance, rel=1e-12)
    assert summaries[0]["best_at_k"]["64"] == approx(chance, rel=1e-12)


def test_every_prompt_is_listed_though_few_groups_keep_their_text(tmp_path, monkeypatch):
    rows = [
        {"step": step, "id": prompt, "prompt": f"p{prompt}", "response": "x" * 200, "reward": prompt % 2}
        for step in range(3)
        for prompt in range(100)
        for _ in range(2)
    ]
    monkeypatch.setattr(_samples, "KEPT_GROUP_BYTES", 3000)
    prompts = report(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "a.html", **FLAGS)["prompts"]
    assert column(prompts["never_solved_list"], "prompt") == [f"p{i}" for i in range(0, 100, 2)]
    assert column(prompts["always_solved_list"], "row") == list(range(3, 200, 4))
    assert "x" * 200 in (tmp_path / "a.html").read_text("utf-8")


@pytest.mark.parametrize("pieces", [range(4), [1, 0]])
def test_every_prompt_is_listed_where_rollouts_are_split(tmp_path, monkeypatch, pieces):
    rows = [
        {
            "input": f"p{prompt}" + f" turn {session}" * 20 * piece,
            "output": "x",
            "score": 0,
            "step": 1,
            "uid": f"u{prompt}_{session}_{piece}",
        }
        for prompt in range(100)
        for session in range(2)
        for piece in pieces
    ]
    monkeypatch.setattr(_samples, "KEPT_GROUP_BYTES", 3000)
    if pieces[0] == 0:  # The later turns must not take the prompts' room.
        monkeypatch.setattr(_samples, "KEPT_PROMPT_BYTES", 3000)
    listed = report(write_jsonl(tmp_path / "1.jsonl", rows))["prompts"]["never_solved_list"]
    assert column(listed, "prompt") == [f"p{i}" for i in range(100)]


def test_a_prompt_is_listed_though_another_rollout_had_it_as_a_later_turn(tmp_path):
    inputs = {"u_0_0": "a", "u_0_1": "b", "u_1_0": "b", "u_0_2": "c"}
    rows = [{"input": text, "output": "x", "score": 0, "step": 1, "uid": uid} for uid, text in inputs.items()]
    (listed,) = report(write_jsonl(tmp_path / "1.jsonl", rows))["prompts"]["never_solved_list"]
    assert (listed["prompt"], listed["row"]) == ("b", 3)


@pytest.mark.parametrize("has_prompts", [False, True])
@pytest.mark.parametrize("kept_bytes", [10_000, 1])
def test_groups_without_ids_are_sampled_whole(tmp_path, monkeypatch, has_prompts, kept_bytes):
    rows = [
        {"response": "x" * 50, "reward": i % 3} | ({"prompt": str(i)} if has_prompts else {})
        for i in range(1600)
    ]
    monkeypatch.setattr(_samples, "KEPT_GROUP_BYTES", kept_bytes)
    report(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "a.html", group_size=16, reward="reward")
    page = (tmp_path / "a.html").read_text("utf-8")
    assert ("x" * 50 in page, "No whole group" in page) == (kept_bytes > 1, kept_bytes == 1)
