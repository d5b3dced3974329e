"""A model that needs no download: a config for random weights, and a tokenizer."""

import json
import random
from pathlib import Path
from string import ascii_lowercase

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONTEXT = 1024

_END = "<end>"
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
HYBRID = {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
"""For a model of four layers, of which two are recurrent."""


def write_model(
    folder: Path, layers: int, heads: int, head_size: int, context: int = CONTEXT, **changes: object
) -> Path:
    """A Llama, but for the `changes` to its config."""
    tokenizer = _tokenizer()
    config = {
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": heads * head_size,
        "intermediate_size": 3 * heads * head_size,
        "num_attention_heads": heads,
        "num_key_value_heads": 1,
        "vocab_size": tokenizer.get_vocab_size(),
        "max_position_embeddings": context,
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _END,
        "chat_template": _TEMPLATE,
    }
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def words(dice: random.Random, count: int) -> str:
    """Text of two tokens a word."""
    return "".join(" " + "".join(dice.choices(ascii_lowercase, k=3)) for _ in range(count))


def _tokenizer() -> Tokenizer:
    """Bytes and pairs of letters, so that random output is mostly text, with some cut UTF-8."""
    merges = [(first, second) for first in "Ġ" + ascii_lowercase for second in ascii_lowercase]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    return tokenizer
