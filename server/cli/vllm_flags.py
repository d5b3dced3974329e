"""vLLM's command line in our words, so that a launch script can move over unchanged."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import yaml

from engine.errors import EngineError

log = logging.getLogger("kvtier")

# Each of vLLM's flags is a flag of ours, or else why it is not needed, and whether it has a value.
_ON, _OFF, _DETECTED = "always on", "off by default", "decided by the checkpoint or the server"
FLAGS: dict[str, str | tuple[str, bool]] = {
    **dict.fromkeys(["--tensor-parallel-size", "-tp"], "--tp"),
    **dict.fromkeys(["--pipeline-parallel-size", "-pp"], "--pp"),
    **dict.fromkeys(["--data-parallel-size", "-dp"], "--dp"),
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "--block-size": "--page-size",
    "--enable-log-requests": "--log-requests",
    "--output-file": "--output",
    "--enable-prefix-caching": (_ON, False),
    "--enable-chunked-prefill": (_ON, False),
    "--enable-auto-tool-choice": (_ON, False),
    "--enable-prompt-tokens-details": (_ON, False),
    "--enable-request-id-headers": (_ON, False),
    "--enable-prompt-embeds": (_ON, False),
    "--enable-sleep-mode": (_ON, False),
    "--enable-reasoning": (_ON, False),
    "--enable-lora": (_ON, False),
    "--async-scheduling": (_ON, False),
    "--disable-log-requests": (_OFF, False),
    "--no-enable-log-requests": (_OFF, False),
    "--disable-uvicorn-access-log": (_OFF, False),
    "--disable-log-stats": ("set by --log-level", False),
    "--uvicorn-log-level": ("set by --log-level", True),
    "--swap-space": ("set by --host-cache", True),
    "--max-lora-rank": (_DETECTED, True),
    "--max-cpu-loras": (_DETECTED, True),
    "--guided-decoding-backend": (_DETECTED, True),
    "--prefix-caching-hash-algo": (_DETECTED, True),
}
# vLLM's values of our flags. None drops the flag, as that is what we do without it.
VALUES: dict[str, dict[str, str | None]] = {
    "--dtype": {"half": "float16", "float": "float32"},
    "--kv-cache-dtype": {"fp8_e4m3": "fp8"},
    "--load-format": {"safetensors": "auto"},
    "--max-model-len": {"auto": None, "-1": None},
    "--quantization": {"awq_marlin": "awq", "gptq_marlin": "gptq"},
    "--tool-call-parser": {
        "qwen3_xml": "qwen3_coder",
        "step3p5": "qwen3_coder",
        "llama4_json": "llama3_json",
        "llama4_pythonic": "pythonic",
    },
}
_COUNTS = ("--max-model-len", "--max-num-batched-tokens", "--device-cache-tokens")
_MULTIPLES = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
_DRAFT_TUNING = (
    *("num_speculative_tokens", "prompt_lookup_max", "prompt_lookup_min", "max_model_len"),
    *("draft_tensor_parallel_size", "disable_by_batch_size"),
)


def in_our_words(words: Sequence[str]) -> list[str]:
    """The words after the command. Those of a `--config` file come first, so the others win."""
    pending = [part for word in words for part in _split(word)]
    if "--config" in pending[:-1]:
        at = pending.index("--config")
        pending = [*_read_config(Path(pending[at + 1])), *pending[:at], *pending[at + 2 :]]
    ours, unneeded = [], []
    while pending:
        word = pending.pop(0)
        match FLAGS.get(word, word):
            case (str(why), has_value):
                unneeded.append(f"{word} ({why})")
                del pending[:has_value]
            case "--speculative-config" if pending:
                ours += _speculation(pending.pop(0), unneeded)
            case str(flag) if pending and (flag in VALUES or flag in _COUNTS):
                given = pending.pop(0)
                if (value := VALUES.get(flag, {}).get(given, _count(flag, given))) is None:
                    unneeded.append(f"{flag} {given} ({_DETECTED})")
                else:
                    ours += [flag, value]
            case str(flag):
                ours.append(flag)
    if unneeded:
        log.info("Not needed here: %s", ", ".join(unneeded))
    return ours


def _split(word: str) -> list[str]:
    """Flags take `_` for `-`. Only those that we look at lose their `=`."""
    name, equals, value = word.partition("=")
    name = name.replace("_", "-") if word.startswith("--") else name
    if equals and name in (*FLAGS, *VALUES, *_COUNTS, "--config", "--speculative-config"):
        return [name, value]
    return [name + equals + value]


def _speculation(text: str, unneeded: list[str]) -> list[str]:
    """Our flags for a `--speculative-config`. What the server decides is added to `unneeded`."""
    try:
        fields = msgspec.json.decode(text, type=dict[str, str | int | None])
    except msgspec.DecodeError as error:
        raise EngineError(f"--speculative-config: {error}") from None
    given = {name: str(value) for name, value in fields.items() if value is not None}
    method, model = given.pop("method", "draft_model"), given.pop("model", None)
    if method == "ngram":
        model = method
    elif method.endswith("mtp"):  # vLLM also has a name for each family's
        model = model or "mtp"
    elif method not in ("eagle3", "draft_model"):
        raise EngineError(f"--speculative-config: method {method!r} is not supported")
    if not model:
        raise EngineError(f"--speculative-config: method {method!r} needs a model")
    ours = ["--speculate", model]
    if quantization := given.pop("quantization", None):
        ours += ["--speculate-quantization", quantization]
    if unknown := given.keys() - set(_DRAFT_TUNING):
        raise EngineError(f"--speculative-config: {min(unknown)} is not supported")
    unneeded += [f"{name} ({_DETECTED})" for name in given]
    return ours


def _count(flag: str, text: str) -> str:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", text) if flag in _COUNTS else None
    return str(round(float(found[1]) * _MULTIPLES[found[2]])) if found else text


def _read_config(path: Path) -> Iterator[str]:
    try:
        typed = msgspec.convert(yaml.safe_load(data := path.read_bytes()) or {}, dict[str, object])
        settings = yaml.load(data, yaml.BaseLoader) or {}  # all as text, or `off` would be false
    except (OSError, yaml.YAMLError, msgspec.ValidationError) as error:
        raise EngineError(f"--config {path}: {' '.join(str(error).split())}") from None
    for name, value in settings.items():
        if isinstance(value, list):
            yield from (*_split(f"--{name}"), *map(str, value))
        elif value in ("true", "True", "yes", "on"):
            yield from _split(f"--{name}")
        elif name == "deterministic" and typed[name] is False:  # the one that is on by default
            yield "--no-deterministic"
        elif value not in ("false", "False", "no", "null", "~", ""):
            text = json.dumps(typed[name]) if isinstance(value, dict) else value
            yield from _split(f"--{name}={text}")
    yield f"--config={path}"  # which ends a list, so that MODEL may follow
