"""Tiny EAGLE-3 heads in plain torch, written from the paper, and saved as they are published."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from tests.support.models import VOCABULARY

WIDTH, HEADS, KV_HEADS, SIZE = 64, 4, 2, 16
LAYER = {"model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": WIDTH}
LAYER |= {"intermediate_size": 96, "num_hidden_layers": 1, "max_position_embeddings": 32}
LAYER |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "rope_theta": 500.0}


class Eagle:
    """`layers` are the model's layers whose inputs it reads."""

    def __init__(self, model, layers, vocabulary=200, embedding=False, **options):
        self.model, self.layers, self.options = model, layers, options
        torch.manual_seed(3)
        shapes = {"fc": (WIDTH, 3 * WIDTH), "lm_head": (vocabulary, WIDTH)}
        for name, heads in {"q": HEADS, "k": KV_HEADS, "v": KV_HEADS}.items():
            shapes[f"midlayer.self_attn.{name}_proj"] = heads * SIZE, 2 * WIDTH
        shapes["midlayer.self_attn.o_proj"] = WIDTH, HEADS * SIZE
        shapes |= {f"midlayer.mlp.{name}_proj": (96, WIDTH) for name in ("gate", "up")}
        shapes["midlayer.mlp.down_proj"] = WIDTH, 96
        shapes |= {"embed_tokens": (VOCABULARY, WIDTH)} if embedding else {}
        self.weights = {name: 0.15 * torch.randn(shape) for name, shape in shapes.items()}
        self.weights["fc"] /= 8  # or the model's large states would drown the head's attention
        own = "input_layernorm", "hidden_norm", "post_attention_layernorm"
        norms = dict.fromkeys(("norm", *(f"midlayer.{each}" for each in own)), WIDTH)
        norms |= {"input_norm": 3 * WIDTH} if options.get("norm_before_fc") else {}
        norms |= {f"fc_norm.{index}": WIDTH for index in range(3) if options.get("fc_norm")}
        self.weights |= {name: torch.rand(size) + 0.5 for name, size in norms.items()}
        self.tokens = torch.randperm(VOCABULARY)[:vocabulary].sort().values

    def save(self, folder, layout="specforge"):
        tensors = {f"{name}.weight": each.detach() for name, each in self.weights.items()}
        tensors["d2t"] = self.tokens - torch.arange(len(self.tokens))
        tensors["t2d"] = torch.isin(torch.arange(VOCABULARY), self.tokens)
        config = {"draft_vocab_size": len(self.tokens)} | self.options
        if layout == "speculators":
            tensors = {name.replace("midlayer", "layers.0"): t for name, t in tensors.items()}
            config |= {"speculators_model_type": "eagle3", "transformer_layer_config": LAYER}
            config |= {"eagle_aux_hidden_state_layer_ids": self.layers, "target_hidden_size": None}
        elif layout == "specforge":
            outputs = {"eagle_aux_hidden_state_layer_ids": [layer - 1 for layer in self.layers]}
            config |= LAYER | {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": outputs}
        else:
            config |= LAYER | {"architectures": ["LlamaForCausalLM"]}
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        if layout == "safeailab":
            torch.save(tensors, folder / "pytorch_model.bin")
        else:
            save_file(tensors, folder / "model.safetensors")
        return folder

    @torch.no_grad()
    def features(self, tokens):
        body, seen = self.model.model, []
        hooks = [
            module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
            for module in (*body.layers, body.norm)
        ]
        body(torch.tensor([tokens]), use_cache=False)
        for hook in hooks:
            hook.remove()
        return torch.cat([seen[layer] for layer in self.layers], 1)

    def project(self, features):
        if self.options.get("norm_before_fc"):
            features = self._norm(features, "input_norm")
        if self.options.get("fc_norm"):
            parts = enumerate(features.chunk(3, 1))
            features = torch.cat([self._norm(part, f"fc_norm.{i}") for i, part in parts], 1)
        return features @ self.weights["fc"].T

    def step(self, states, tokens, positions):
        """The logits of every row, and the states that it would go on from."""
        table = self.weights.get("embed_tokens", self.model.get_input_embeddings().weight.detach())
        normed = self._norm(states, "midlayer.hidden_norm")
        pairs = torch.cat([self._norm(table[tokens], "midlayer.input_layernorm"), normed], 1)
        q, k, v = (
            self._linear(pairs, f"self_attn.{name}").unflatten(1, (-1, SIZE)).transpose(0, 1)
            for name in "qkv"
        )
        q, k = _rotated(q, positions), _rotated(k, positions)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = normed if self.options.get("norm_before_residual") else states
        x = x + self._linear(attended.transpose(0, 1).flatten(1), "self_attn.o")
        y = self._norm(x, "midlayer.post_attention_layernorm")
        y = F.silu(self._linear(y, "mlp.gate")) * self._linear(y, "mlp.up")
        x = x + self._linear(y, "mlp.down")
        final = self._norm(x, "norm")
        return final @ self.weights["lm_head"].T, final if self.options.get("norm_output") else x

    @torch.no_grad()
    def check(self, tokens, drafts, unseen=()):
        """Each draft is the head's first choice, or as good as, without the `unseen` positions."""
        positions = [at for at in range(len(tokens) - 1) if at not in unseen]
        states = self.project(self.features(tokens[:-1]))[positions]
        tokens = [tokens[at + 1] for at in positions]
        for draft in drafts:
            logits, carried = self.step(states, tokens, positions)
            assert logits[-1, self.tokens.tolist().index(draft)] > logits[-1].max() - 1e-3
            states, tokens = torch.cat([states, carried[-1:]]), [*tokens, draft]
            positions = [*positions, positions[-1] + 1]

    def learn(self, tokens, steps):
        """Fit it to one text, for two tokens in a row. Its vocabulary must be the model's."""
        features, following = self.features(tokens[:-2]), torch.tensor(tokens[2:])
        optimizer = torch.optim.Adam([w.requires_grad_() for w in self.weights.values()], 0.01)
        for _ in range(steps):
            states, positions = self.project(features), range(len(features))
            logits, carried = self.step(states, tokens[1:-1], positions)
            further, _ = self.step(carried[:-1], tokens[2:-1], positions[1:])
            loss = F.cross_entropy(logits, following) + F.cross_entropy(further, following[1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return self

    def _norm(self, x, name):
        return F.rms_norm(x, x.shape[-1:], self.weights[name], 1e-6)

    def _linear(self, x, name):
        return x @ self.weights[f"midlayer.{name}_proj"].T


def _rotated(x, positions):
    speeds = LAYER["rope_theta"] ** -(torch.arange(0, SIZE, 2) / SIZE)
    angles, (first, second) = torch.tensor(positions)[:, None] * speeds, x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
