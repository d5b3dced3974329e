"""Which features work together. The manual's table is written from this, and tests prove it."""

from itertools import combinations
from typing import NamedTuple


class Feature(NamedTuple):
    title: str
    how: str
    named: str = ""
    """A pattern for the words by which an error names it."""
    needs: str = ""


MODELS = {
    "hybrid": Feature("Hybrid", "Recurrent layers, as in Qwen3.5", "recurrent|linear_attention"),
    "window": Feature("Sliding window", "As in Gemma and gpt-oss", "window"),
    "latent": Feature("Latent attention", "As in DeepSeek-V3", "latent"),
    "moe": Feature("MoE", "Experts, as in Qwen3-30B-A3B"),
    "gguf": Feature("GGUF", "A `.gguf` file as the model", "GGUF"),
    "image": Feature("Images", "A vision model, and an image in a chat", "image"),
    "audio": Feature("Audio", "An audio model, and a clip in a chat", "audio"),
    "diffusion": Feature("Block diffusion", "As in SDAR", "diffusion"),
}
OPTIONS = {
    "transformers": Feature("transformers backend", "`--model-impl transformers`", "transformers"),
    "int8": Feature("Quantized weights", "`--quantization int8`"),
    "kv8": Feature("Quantized KV", "`--kv-cache-dtype int8`", "kv_cache_dtype"),
    "lora": Feature("LoRA", "`--lora-modules`"),
    "grammar": Feature("Grammars", "`structured_outputs` in a request", "structured_outputs"),
    "ngram": Feature("N-gram drafts", "`--speculate ngram`", "speculate"),
    "draft": Feature("Draft model", "`--speculate MODEL`", "speculate"),
    "head": Feature("Draft head", "`--speculate HEAD`, here EAGLE-3", "speculate"),
}
PARALLELISM = {
    "tp": Feature("Tensor parallel", "`--tp 2`"),
    "pp": Feature("Pipeline parallel", "`--pp 2`", r"\bpp\b"),
    "cp": Feature("Context parallel", "`--cp 2`", r"\bcp\b", "tp"),
    "sp": Feature("Sequence parallel", "`--enable-sequence-parallel`", "sequence_parallel", "tp"),
    "ep": Feature("Expert parallel", "`--enable-expert-parallel`", needs="tp moe"),
    "dpa": Feature("DP attention", "`--enable-dp-attention`", "dp_attention", "tp moe ep"),
    "dp": Feature("Replicas", "`--dp 2`"),
    "pd": Feature("Prefill replicas", "`--prefill-replicas 1`", "prefill_replicas", "dp peer"),
}
TIERS = {
    "host": Feature("Host tier", "`--host-cache`"),
    "disk": Feature("Disk tier", "`--disk-cache`"),
    "remote": Feature("Remote tier", "`--remote-cache`, here a folder"),
    "peer": Feature("Peer tier", "Pages from other replicas, with `--dp`", needs="dp"),
}
DEVICES = {
    "cpu": Feature("CPU kernels", "The default without a GPU"),
    "reference": Feature("Reference kernels", "`--kernels reference`, on the CPU"),
    "cuda": Feature("CUDA kernels", "The default on a GPU, here in Triton's interpreter"),
}
NAMES = MODELS | OPTIONS | PARALLELISM | TIERS | DEVICES


def features(names):
    """Those, and what they need."""
    names = names.split() if isinstance(names, str) else names
    return frozenset(names).union(*(NAMES[name].needs.split() for name in names))


MODEL_TRAITS = features(MODELS)
CHECKPOINTS = {
    "text llama": "",
    "text qwen3_moe": "moe",
    "text qwen3_5_text": "hybrid",
    "text qwen3_5_moe_text": "hybrid moe",
    "text gemma3_text": "window",
    "text deepseek_v3": "latent moe",
    "gguf llama": "gguf",
    "gguf qwen3_5_moe": "gguf hybrid moe",
    "gguf gpt_oss": "gguf window moe",
    "gguf deepseek_v3": "gguf latent moe",
    "vision qwen3_vl_moe": "image moe",
    "vision qwen3_5_moe": "image hybrid moe",
    "vision gemma3": "image window",
    "audio qwen2_audio": "audio",
    "diffusion qwen3": "diffusion",
    "diffusion qwen3_moe": "diffusion moe",
}
"""The kind and the family of each tiny checkpoint, and its traits."""

WORKS, AT_START, PER_REQUEST = "yes", "**no**", "**400**"
UNUSED, INTERPRETED, NOT_RUN, MEANINGLESS = "**unused**", "interpreted", "not run", "n/a"

CUDA_CASES = {
    "gguf llama": "lora grammar",
    "text llama": "transformers",
    "text qwen3_5_text": "int8 kv8",
    "text deepseek_v3": "",
    "vision gemma3": "",
    "audio qwen2_audio": "",
    "diffusion qwen3": "",
}
"""Triton's interpreter takes seconds for a step, so it gets one short request for each of these."""
_ON_CUDA = " ".join(f"{CHECKPOINTS[name]} {more}" for name, more in CUDA_CASES.items())


class Rule(NamedTuple):
    """`first` does not work with any of `others`."""

    first: str
    others: str
    outcome: str
    advice: str = ""


RULES = (
    Rule(
        "transformers",
        "hybrid audio diffusion",
        AT_START,
        "Leave `--model-impl` out: these models are native.",
    ),
    Rule(
        "transformers",
        "gguf",
        AT_START,
        "Leave `--model-impl` out, or serve the original checkpoint.",
    ),
    Rule(
        "transformers",
        "image",
        PER_REQUEST,
        "Leave `--model-impl` out. Qwen3-VL does not start with it.",
    ),
    Rule("transformers", "head", AT_START, "Use n-grams or a draft model."),
    Rule(
        "transformers", "cp sp dpa", AT_START, "Use `--tp`, `--pp` or `--enable-expert-parallel`."
    ),
    Rule(
        "gguf",
        "image audio",
        PER_REQUEST,
        "An `mmproj` file is not read. Serve the original checkpoint.",
    ),
    Rule("latent", "kv8", AT_START, "Its pages are already compressed."),
    Rule("diffusion", "ngram draft head", AT_START, "A pass already fixes several tokens."),
    Rule("diffusion", "grammar", PER_REQUEST, "Tokens are not chosen from left to right."),
    Rule("dpa", "pp cp sp pd", AT_START, "Use `--enable-expert-parallel`."),
    Rule("dpa", "peer", UNUSED, "Replicas still share pages through the disk or a remote store."),
    Rule("cuda", _ON_CUDA, INTERPRETED),
    Rule("cuda", " ".join(NAMES.keys() - DEVICES.keys() - features(_ON_CUDA)), NOT_RUN),
    Rule("ngram", "draft head", MEANINGLESS),
    Rule("draft", "head", MEANINGLESS),
    Rule("cpu", "reference cuda", MEANINGLESS),
    Rule("reference", "cuda", MEANINGLESS),
)
RULE_OF = {frozenset((r.first, other)): r for r in RULES for other in r.others.split()}
REFUSED_TRIPLE = frozenset(("window", "image", "cp"))
"""Gemma's images attend both ways, which a window that is split among ranks cannot serve."""

_TRAITS = {name: features(traits) for name, traits in CHECKPOINTS.items()}


def checkpoints_with(chosen):
    return [name for name, traits in _TRAITS.items() if chosen & MODEL_TRAITS <= traits]


def outcome(first, second):
    if rule := RULE_OF.get(frozenset((first, second))):
        return rule.outcome
    return WORKS if checkpoints_with(features([first, second])) else MEANINGLESS


def pairs(*outcomes):
    return [pair for pair in combinations(NAMES, 2) if outcome(*pair) in outcomes]
