"""How long a reply stalls while another request's image or clip is encoded.

    python -m benchmarks.encoder_stall

One reply streams throughout. Its usual gap between tokens is the median while a long text is
prefilled, and `ratio` is its longest gap during the image or the clip, divided by that. The target
is 3 or less. The weights are random: a decoder of SmolLM2-135M's shape, and the towers of
Qwen2.5-VL and Qwen2-Audio with fewer layers.
"""

import argparse
import asyncio
import base64
import io
import json
import statistics
import tempfile
import time
from collections.abc import Awaitable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from engine import Engine, SamplingParams
from engine.models.config import Json

_IMAGE, _AUDIO = "<|image_pad|>", "<|AUDIO|>"
_TEMPLATE = (
    "{% for m in messages %}{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}"
    f"{{% else %}}{{{{ '{_IMAGE}' if p.type == 'image' else '{_AUDIO}' }}}}"
    "{% endif %}{% endfor %}{% endfor %}"
)
_WIDTH, _CONTEXT = 576, 32768
_ONE_TOKEN = SamplingParams(max_tokens=1)


def save_model(folder: Path, modality: str, options: argparse.Namespace) -> None:
    text = {"vocab_size": 272, "hidden_size": _WIDTH, "intermediate_size": 1536}
    text |= {"num_hidden_layers": options.layers, "max_position_embeddings": _CONTEXT}
    text |= {"num_attention_heads": 9, "num_key_value_heads": 3}
    text |= {"bos_token_id": 0, "eos_token_id": 0}
    layers = options.tower_layers
    config: Json = {
        "model_type": "qwen2_audio",
        "text_config": text,
        "audio_config": {"encoder_layers": layers},
        "audio_token_index": 257,
    }
    if modality == "image":
        tower: Json = {"depth": layers, "hidden_size": 1280, "out_hidden_size": _WIDTH}
        config = {
            "model_type": "qwen2_5_vl",
            "text_config": text | {"rope_parameters": {"mrope_section": [8, 12, 12]}},
            "vision_config": tower | {"fullatt_block_indexes": list(range(layers))[::-8]},
        }
        (folder / "preprocessor_config.json").write_text(json.dumps({"max_pixels": 12_845_056}))
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))

    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_IMAGE, _AUDIO])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def question(modality: str, side: int, seed: int) -> list[Json]:
    """About noise: a square of `side` pixels, or 30 seconds."""
    rng, file = np.random.default_rng(seed), io.BytesIO()
    if modality == "image":
        Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)).save(file, "JPEG")
    else:
        soundfile.write(file, rng.uniform(-0.5, 0.5, 30 * 16_000), 16_000, format="WAV")
    url = f"data:{modality}/*;base64,{base64.b64encode(file.getvalue()).decode()}"
    part = {"type": f"{modality}_url", f"{modality}_url": {"url": url}}
    return [{"role": "user", "content": [part, {"type": "text", "text": "What is this?"}]}]


async def gaps_during(engine: Engine, work: Awaitable[object]) -> list[float]:
    """The seconds between a reply's tokens, from the start of `work` until one follows its end."""
    params = SamplingParams(max_tokens=_CONTEXT // 2, ignore_eos=True, allowed_token_ids=[40])
    stream = engine.stream([1, 2, 3], params)
    await anext(stream)
    task, times = asyncio.ensure_future(work), [time.perf_counter()]
    async for _ in stream:
        times.append(time.perf_counter())
        if task.done():
            break
    await stream.aclose()
    await task
    return [after - before for before, after in pairwise(times)]


async def measure(modality: str, options: argparse.Namespace) -> dict[str, Any]:
    settings = {"load_format": "dummy", "speculate": "off", "disk_cache": 0, "host_cache": 0}
    settings |= {"device_cache_tokens": _CONTEXT} | options.settings
    text = np.random.default_rng(0).integers(0, 256, options.text_tokens).tolist()
    first, second = (question(modality, options.side, seed) for seed in (1, 2))
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder), modality, options)
        async with Engine(folder, **settings) as engine:
            started = time.perf_counter()
            await engine.generate(first, _ONE_TOKEN)
            alone = time.perf_counter() - started
            under_text = await gaps_during(engine, engine.generate(text, _ONE_TOKEN))
            under_tower = await gaps_during(engine, engine.generate(second, _ONE_TOKEN))
    # A few quick steps come before the prefill and after it, so each gap counts by its length.
    usual = _weighted_median(under_text)
    return {
        "modality": modality,
        "usual_gap_ms": round(1000 * usual, 1),
        "longest_gap_ms": round(1000 * max(under_tower), 1),
        "median_gap_ms": round(1000 * statistics.median(under_tower), 1),
        "ratio": round(max(under_tower) / usual, 2),
        "first_token_alone_s": round(alone, 2),
        "first_token_beside_a_reply_s": round(sum(under_tower), 2),
    }


def _weighted_median(gaps: list[float]) -> float:
    return float(np.quantile(gaps, 0.5, weights=gaps, method="inverted_cdf"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--modality", choices=["image", "audio"], help="default: both")
    parser.add_argument("--side", type=int, default=896, help="of the image, in pixels")
    parser.add_argument("--tower-layers", type=int, default=8, help="the published ones have 32")
    parser.add_argument("--layers", type=int, default=30, help="of the decoder")
    parser.add_argument(
        "--text-tokens", type=int, default=3072, help="of the text that is prefilled"
    )
    parser.add_argument("--settings", type=json.loads, default={}, help="for Engine, as JSON")
    options = parser.parse_args()
    for modality in [options.modality] if options.modality else ["image", "audio"]:
        print(json.dumps(asyncio.run(measure(modality, options))), flush=True)


if __name__ == "__main__":
    main()
