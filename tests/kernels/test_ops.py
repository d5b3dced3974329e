"""Every operation of every backend computes what the reference does."""

from itertools import product

import pytest
import torch

from tests.kernels.operands import (
    CPU,
    GPU,
    PADDING,
    REFERENCE,
    Heads,
    activations,
    assert_close,
    make_batch,
    make_sampling,
    page_pool,
    rope_table,
    shuffled_tables,
    staged,
    strided,
)

full = pytest.mark.full


# Matrices and rows


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 64, 64), (3, 1, 16), (7, 257, 80), (70, 131, 576)]
)
def test_linear(ops, rows, outputs, inputs):
    weight = (torch.randn(outputs, inputs) * inputs**-0.5).to(ops.weight_dtype)
    x = activations(ops, rows, inputs)
    expected = REFERENCE.linear(x.float(), REFERENCE.pack(weight)).to(x.dtype)
    assert_close(ops.linear(strided(x, ops.device), ops.pack(weight)), expected)


def test_embed_reads_a_copy_of_the_weight_in_the_weight_dtype(ops):
    weight = torch.randn(131, 48)
    tokens = [130, 0, 17, 17, 64, 129]
    expected = weight[tokens].to(ops.weight_dtype).to(ops.activation_dtype)
    table = ops.pack(weight)
    weight.zero_()
    assert (table.outputs, table.inputs) == (131, 48)
    assert torch.equal(ops.embed(table, staged(tokens, torch.int32, ops.device, 1)).cpu(), expected)


def test_take(ops):
    x = activations(ops, 9, 80)
    rows = [8, 0, 3, 3]
    taken = ops.take(strided(x, ops.device), staged(rows, torch.int32, ops.device, 1))
    assert torch.equal(taken.cpu(), x[rows])


@pytest.mark.parametrize("adding", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(1, 16), (5, 576), (3, 4096), (2, 5120)])
def test_rms_norm(ops, rows, width, adding):
    x, weight = activations(ops, rows, width, spread=300), torch.randn(width)
    add = activations(ops, rows, width, spread=300) if adding else None
    if rows > 1:
        x[1] /= 1e5  # Small enough for eps to matter.
    ours = strided(x, ops.device)
    out = ops.rms_norm(ours, weight.to(ops.device), 1e-5, add.to(ops.device) if adding else None)
    assert_close(out, REFERENCE.rms_norm(x, weight, 1e-5, add))
    assert torch.equal(ours.cpu(), x)


@pytest.mark.parametrize(("rows", "width"), [(1, 16), (5, 1536), (2, 2064)])
def test_silu_mul(ops, rows, width):
    x = activations(ops, rows, 2 * width, spread=3)
    x[0, :2] = torch.tensor([-200.0, 200.0])
    assert_close(ops.silu_mul(strided(x, ops.device)), REFERENCE.silu_mul(x))


# Rotation, the KV store and attention

MIXED = [(0, 1), (31, 32), (150, 151), PADDING, (0, 37), (139, 190), (16, 17), (14, 16)]


def attend(ops, heads, spans, tables, history, qkv, kv, turned=None, **options):
    """Store what came before this step, then run the step. Returns its queries and its result."""
    turned = heads.size if turned is None else turned
    rope = rope_table(max(end for _, end in spans) + 1, turned).to(ops.device)
    earlier = [(0, max(start, 0)) for start, _ in spans]
    if cached := [pair for pair in zip(earlier, tables, strict=True) if pair[0][1]]:
        batch = make_batch(*zip(*cached, strict=True), heads.page_size, ops.device)
        ops.rope_and_store(strided(history, ops.device), rope, kv, batch)
    batch = make_batch(spans, tables, heads.page_size, ops.device)
    queries = ops.rope_and_store(strided(qkv, ops.device), rope, kv, batch)
    return queries, ops.attention(queries, kv, batch, 1.5 * heads.size**-0.5, **options)


def check_attention(ops, heads, spans, **options):
    tables = shuffled_tables([end for _, end in spans], heads.page_size)
    history = activations(ops, sum(max(start, 0) for start, _ in spans), heads.qkv_width)
    qkv = activations(ops, sum(end - start for start, end in spans), heads.qkv_width)
    step = (heads, spans, tables, history, qkv)
    pool = page_pool(sum(map(len, tables)) + 1, heads, ops.kv_dtype, ops.device)
    expected = attend(REFERENCE, *step, pool[:, 1].to(CPU, copy=True), **options)
    queries, out = attend(ops, *step, pool[:, 1], **options)

    assert_close(queries, expected[0])
    assert_close(out, expected[1], ops.kv_dtype)
    assert pool[:, ::2].isnan().all(), "another layer was written"
    written = int(pool.isfinite().sum())
    assert written == sum(end for _, end in spans) * heads.kv * 2 * heads.size


@pytest.mark.parametrize(
    "heads",
    [
        Heads(2, 2, 16),
        Heads(4, 2, 32, page_size=64),
        Heads(9, 3, 64),
        Heads(7, 1, 80, page_size=32),
        Heads(2, 2, 96),
        Heads(8, 2, 128),
        Heads(2, 1, 256, page_size=32),
    ],
    ids=str,
)
def test_attention_over_a_mixed_batch(ops, heads):
    check_attention(ops, heads, MIXED)


@pytest.mark.parametrize(
    "spans",
    [
        pytest.param([(0, 1)], id="first-token"),
        pytest.param([(0, 300)], id="cold-prompt"),
        pytest.param([(700, 701), (63, 64), (64, 65), PADDING, PADDING], id="padded-decodes"),
        pytest.param([(2, 3), (1100, 1105)], id="short-query-long-cache"),
        pytest.param([PADDING, PADDING], id="only-padding"),
        pytest.param([(3, 9), PADDING, (20, 21)], id="padding-after-a-prefill"),
    ],
)
def test_attention_over_other_batches(ops, spans):
    check_attention(ops, Heads(3, 1, 32), spans)


@pytest.mark.parametrize(("window", "softcap"), [(1, 0.0), (23, 0.0), (0, 2.0), (300, 30.0)])
def test_attention_with_a_window_or_a_softcap(ops, window, softcap):
    spans = [(5, 6), (22, 23), (23, 24), (330, 331), (0, 40), (330, 480)]
    check_attention(ops, Heads(2, 1, 32), spans, window=window, softcap=softcap)


@pytest.mark.parametrize("turned", [0, 8, 24])
def test_rope_may_turn_only_the_start_of_each_head(ops, turned):
    check_attention(ops, Heads(4, 2, 32), [(20, 21), PADDING, (3, 12)], turned=turned)


@full
@pytest.mark.parametrize("size", [64, 80, 96, 128, 256])
@pytest.mark.parametrize(
    ("group", "page_size"), [(1, 16), (3, 32), (4, 16), (7, 128), (16, 256), (24, 16)]
)
def test_attention_over_every_shape(ops, group, page_size, size):
    check_attention(ops, Heads(2 * group, 2, size, page_size), MIXED)


@full
@pytest.mark.parametrize("window", [0, 64, 129, 1000])
@pytest.mark.parametrize(
    "spans",
    [
        pytest.param([(4500, 4501)], id="one-decode"),
        pytest.param([(2030, 2060)], id="one-chunk"),
        pytest.param([(0, 1300)], id="long-prompt"),
    ],
)
def test_attention_at_scale(ops, spans, window):
    check_attention(ops, Heads(4, 1, 64), spans, window=window)


@full
def test_attention_over_hundreds_of_prefills(ops):
    spans = [(at % 5, at % 5 + 3 - at % 3) for at in range(270)]
    check_attention(ops, Heads(4, 1, 16), spans)


def test_pages_may_lie_beyond_32_bit_offsets(ops):
    heads, spans, tables = Heads(2, 1, 16), [(20, 21), (0, 20)], [[0, 32], [33, 1]]
    step = (heads, spans, tables, *(activations(ops, rows, heads.qkv_width) for rows in (20, 21)))
    near = page_pool(34, heads, ops.kv_dtype, CPU)[:, 1]
    try:  # Untouched, so on a CPU it takes address space but no memory.
        arena = torch.empty(34, 2**26, dtype=ops.kv_dtype, device=ops.device)
    except RuntimeError:
        pytest.skip("no room for a pool this large")
    far = arena[:, : near[0].numel()].unflatten(1, near.shape[1:]).copy_(near)
    assert_close(attend(ops, *step, far)[1], attend(REFERENCE, *step, near)[1], ops.kv_dtype)


# Sampling


def sample(ops, logits, rows):
    tokens = staged([-1] * len(rows), torch.int32, ops.device, 3)
    logprobs = staged([1.0] * len(rows), torch.float32, ops.device, 2)
    ops.sample(strided(logits, ops.device), make_sampling(rows, ops.device), tokens, logprobs)
    return tokens.cpu(), logprobs.cpu()


def check_sampling(ops, logits, rows):
    """A draw within rounding of the border between two tokens may take either."""
    tokens, logprobs = sample(ops, logits, rows)
    allowed = [
        sample(REFERENCE, logits, [(*how, min(max(draw + slack, 0), LAST)) for *how, draw in rows])
        for slack in (0, -2e-6, 2e-6)
    ]
    for index, row in enumerate(rows):
        assert int(tokens[index]) in [int(choice[index]) for choice, _ in allowed], row
    expected = logits.double().log_softmax(1)[range(len(rows)), tokens]
    assert_close(logprobs, expected.float())
    return tokens.tolist()


LAST = 1 - 2**-24
SETTINGS = [
    (0.0, 0, 1.0),
    (0.0, 5, 0.5),
    (1.0, 0, 1.0),
    (0.6, 0, 1.0),
    (2.0, 1, 1.0),
    (1.5, 3, 1.0),
    (3.0, 40, 1.0),
    (1.0, 2**31 - 1, 1.0),
    (1.0, 0, 0.9),
    (2.0, 0, 0.3),
    (1.0, 0, 1e-6),
    (1.7, 20, 0.8),
]


@pytest.mark.parametrize(
    ("vocabulary", "draws"),
    [
        (7, 1),
        (1001, 2),
        (9001, 1),
        pytest.param(1024, 20, marks=full),
        pytest.param(50257, 2, marks=full),
        pytest.param(128256, 1, marks=() if GPU else full),
        pytest.param(151936, 1, marks=full),
    ],
)
def test_sampling(ops, vocabulary, draws):
    rows = [(*how, float(torch.rand(()))) for how in SETTINGS * draws]
    logits = activations(ops, len(rows), vocabulary, spread=3)
    logits[::3] -= 40
    check_sampling(ops, logits, rows)


def test_greedy_takes_the_first_largest_logit(ops):
    logits = activations(ops, 3, 5003)
    logits[0, [4000, 1500, 1501]] = logits[1, 5002] = logits[2] = 9.0
    assert check_sampling(ops, logits, [(0.0, 0, 1.0, 0.9)] * 3) == [1500, 5002, 0]


@pytest.mark.parametrize("temperature", [1e-4, 1e-20, 1e-40])
def test_a_tiny_temperature_chooses_among_the_largest_logits(ops, temperature):
    logits = activations(ops, 4, 3001)
    logits[:, [70, 2900]] = 30.0
    rows = [(temperature, *how, draw) for how in [(0, 1.0), (5, 0.9)] for draw in (0.2, 0.8)]
    assert check_sampling(ops, logits, rows) == [70, 2900, 70, 2900]


@pytest.mark.parametrize("tie", [5.0, 0.0, -5.0])
@pytest.mark.parametrize(("top_k", "top_p"), [(2, 1.0), (0, 0.4), (3, 0.4)])
def test_filters_keep_every_tie(ops, top_k, top_p, tie):
    logits = torch.full((4, 2500), tie - 12, dtype=ops.activation_dtype)
    logits[:, [3, 1200, 2499]] = tie
    logits[:, 1200] = tie or -0.0
    logits[:, 600] = tie + 0.25
    logits[:, [0, 1800]] = tie - 2
    rows = [(1.0, top_k, top_p, draw) for draw in (0.0, 0.4, 0.65, LAST)]
    assert check_sampling(ops, logits, rows) == [3, 600, 1200, 2499]


def test_banned_tokens_are_never_drawn(ops):
    filters = [(0, 1.0), (50, 1.0), (0, 0.99)]
    rows = [(0.8, *how, draw) for how, draw in product(filters, (0.0, 0.5, LAST))]
    logits = torch.full((len(rows), 4500), -torch.inf, dtype=ops.activation_dtype)
    logits[:, [1100, 1107, 3300]] = torch.tensor([0.5, 1.0, 0.25], dtype=logits.dtype)
    assert check_sampling(ops, logits, rows) == [1100, 1107, 3300] * 3


@pytest.mark.parametrize("how", [(0.0, 0, 1.0), (1.0, 0, 1.0), (0.7, 5, 0.9)], ids=str)
def test_a_broken_row_gets_some_token_and_harms_no_other(ops, how):
    logits = activations(ops, 5, 2100)
    logits[0, 1500] = logits[1] = torch.nan
    logits[2, 2099] = torch.inf
    logits[3] = -torch.inf
    tokens, logprobs = sample(ops, logits, [(*how, 0.5)] * 5)
    assert ((tokens >= 0) & (tokens < 2100)).all()
    assert logprobs.isnan().tolist() == [True, True, True, True, False]
    assert check_sampling(ops, logits[4:], [(*how, 0.5)]) == [tokens[4]]


def test_a_row_samples_the_same_alone_and_in_a_batch(ops):
    rows = [(*how, float(torch.rand(()))) for how in SETTINGS[1::2]]
    logits = activations(ops, len(rows), 3001)
    tokens, logprobs = sample(ops, logits, rows)
    for index, row in enumerate(rows):
        assert sample(ops, logits[index, None], [row]) == (tokens[index], logprobs[index])
