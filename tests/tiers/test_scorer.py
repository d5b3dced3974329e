import pickle
from itertools import accumulate, pairwise
from random import Random

import pytest

from benchmarks.mooncake import Request
from benchmarks.simulated_tier import SimulatedTier, hit_rate, page_keys
from benchmarks.synthetic_traces import WORKLOADS, synthesize
from tiers.policy.hazards import HORIZON
from tiers.policy.history import History, LastUse
from tiers.policy.scorer import MAX_BONUS, STEP, EvictionScorer

TODAY = 1.8e9
DAY = 24 * 3600

# The gap, in seconds, before the nth request.
CLOCKS = {
    "steady": lambda n: 1,
    "stopped": lambda n: 0,
    "steps back": lambda n: -DAY if n == 1000 else 1,
    "pauses": lambda n: 5 * DAY if n % 300 == 0 else 1,
    "speeds up": lambda n: 3600 if n < 1000 else 0.01,
    "slows down": lambda n: 0.01 if n < 1000 else 60,
}


def in_full_run(*values):
    return [pytest.param(value, marks=pytest.mark.full) for value in values]


def cases_in_full_run(*cases):
    return [pytest.param(*case, marks=pytest.mark.full) for case in cases]


def timed(trace, clock):
    times = accumulate(map(CLOCKS[clock], range(len(trace))))
    return [
        Request(1000 * (TODAY + time), request.hash_ids)
        for time, request in zip(times, trace, strict=True)
    ]


def gain_over_lru(trace, capacity):
    return hit_rate(trace, capacity, "ours") - hit_rate(trace, capacity, "lru")


def test_with_no_evidence_a_score_is_the_time_of_use():
    scorer = EvictionScorer(100)
    assert scorer.score([], TODAY) == []
    for second in range(1, 100):
        keys = [bytes([second, depth]) for depth in range(3)]
        now = TODAY + second
        assert scorer.score(keys, now) == [now, now - STEP, now - 2 * STEP]


@pytest.mark.parametrize(
    ("capacity", "clock"),
    [
        (1, "steady"),
        (4, "steady"),
        (300, "steps back"),
        *cases_in_full_run((5000, "steady"), *((300, c) for c in CLOCKS if c != "steps back")),
    ],
)
def test_scores_fall_along_a_prompt_and_stay_near_the_present(capacity, clock):
    trace = timed(synthesize("chat", 1500 if capacity > 4 else 200), clock)
    scorer, latest = EvictionScorer(capacity), 0
    for request, keys in zip(trace, page_keys(trace), strict=True):
        now = request.timestamp / 1000
        latest = max(latest, now)
        scores = scorer.score(keys, now)
        assert len(scores) == len(keys)
        assert all(parent - child >= STEP for parent, child in pairwise(scores))
        assert abs(scores[0] - latest) <= MAX_BONUS + 1


def test_a_tier_never_gives_up_a_parent_before_its_child():
    trace = synthesize("zipf", 1500)
    scorer, tier, parents = EvictionScorer(150), SimulatedTier(150), {}
    for request, keys in zip(trace, page_keys(trace), strict=True):
        parents.update(zip(keys[1:], keys, strict=False))
        tier.serve(keys, scorer.score(keys, TODAY + request.timestamp / 1000))
        assert all(parents[key] in tier.scores for key in tier.scores if key in parents)


@pytest.mark.parametrize(("capacity", "prompt_pages"), [(64, 20), (20_000, 4000)])
def test_memory_is_level_from_the_start(capacity, prompt_pages):
    rng, scorer = Random(0), EvictionScorer(capacity)
    at_first = len(pickle.dumps(scorer))
    for second in range(50):
        scorer.score([rng.randbytes(32) for _ in range(prompt_pages)], TODAY + second)
    assert len(pickle.dumps(scorer)) < 1.01 * at_first
    assert at_first < 7_000_000


@pytest.mark.parametrize("make_key", [lambda n: n.to_bytes(8), lambda n: Random(n).randbytes(32)])
def test_a_full_history_recalls_its_recent_pages_and_never_the_wrong_use(make_key):
    history, pages = History(capacity=64), 64
    prompts = [[make_key(n * pages + depth) for depth in range(pages)] for n in range(100)]
    runs = [[(LastUse(n, pages, 8 * n, c, 0), pages // 2) for c in (0, 1)] for n in range(100)]
    for keys, its_runs in zip(prompts, runs, strict=True):
        history.put(keys, its_runs)
    for n, keys in enumerate(prompts):
        written = [use for use, count in runs[n] for _ in range(count)]
        recalled, age = history.get(keys, tick=800), 800 - 8 * n
        assert all(found in (use, None) for found, use in zip(recalled, written, strict=True))
        assert recalled == written or age > HORIZON / 2
        assert not any(recalled) or age < HORIZON


@pytest.mark.parametrize(
    ("workload", "least_gain"),
    [
        ("scans", 0.1),
        *cases_in_full_run(("zipf", 0.05), ("chat", 0.01), ("twice", 0.05)),
        *cases_in_full_run(("cyclic", 0), ("shifting", 0)),
        # LRU cannot be beaten on these, and chance may go either way.
        ("agents", -0.003),
        *cases_in_full_run(("recency", -0.005)),
    ],
)
def test_it_beats_lru_where_reuse_has_a_pattern_and_matches_it_elsewhere(workload, least_gain):
    assert gain_over_lru(synthesize(workload, 4000), 800) >= least_gain


@pytest.mark.parametrize(
    "clock", ["steady", *in_full_run("stopped", "steps back", "pauses", "speeds up", "slows down")]
)
def test_it_beats_lru_on_any_clock(clock):
    assert gain_over_lru(timed(synthesize("zipf", 2500), clock), 500) > 0.03


@pytest.mark.parametrize("clock", in_full_run("steady", "steps back", "speeds up"))
def test_it_catches_up_with_lru_after_the_workload_changes(clock):
    trace = timed(synthesize("zipf", 1000) + synthesize("agents", 1750), clock)
    before = trace[:-500]

    def blocks(requests):
        return sum(len(request.hash_ids) for request in requests)

    lead, earlier_lead = (gain_over_lru(part, 500) * blocks(part) for part in (trace, before))
    assert (lead - earlier_lead) / blocks(trace[-500:]) > -0.005


@pytest.mark.parametrize("seed", [1, *in_full_run(2, 3)])
def test_it_gives_up_what_it_learned_as_soon_as_that_mispredicts(seed):
    # The first teaches that new pages are worthless, and in the second only they are reused.
    trace = synthesize("zipf", 1500, seed) + synthesize("twice", 700, seed)
    assert gain_over_lru(timed(trace, "steady"), 2400) > -0.005


@pytest.mark.full
def test_smaller_pages_do_not_change_the_outcome():
    trace = synthesize("scans", 1500)
    split = [
        Request(request.timestamp, [block for block in request.hash_ids for _ in range(8)])
        for request in trace
    ]
    coarse = hit_rate(trace, 800, "ours")
    assert coarse > hit_rate(trace, 800, "lru") + 0.05
    assert hit_rate(split, 8 * 800, "ours") == pytest.approx(coarse, abs=0.02)


@pytest.mark.full
@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize("capacity", [50, 200, 800, 2400, 6000])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_it_is_never_far_below_lru(workload, capacity, seed):
    # What was learned from one workload costs hits on the next, until it is unlearned.
    allowance = 0.005 if workload in ("shifting", "changing") else 0.003
    assert gain_over_lru(synthesize(workload, 6000, seed), capacity) >= -allowance
