"""Adapters with random weights, saved by PEFT."""

import copy

import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model


def save_lora(model, folder, seed=0, **options):
    """Returns the adapted model, and leaves `model` as it is."""
    options = {"r": 4, "lora_alpha": 2, "target_modules": "all-linear"} | options
    return _save(model, folder, seed, LoraConfig(task_type="CAUSAL_LM", **options))


def save_prompt_adapter(model, folder, count, seed=0):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=count)
    return _save(model, folder, seed, config)


def _save(model, folder, seed, config):
    torch.manual_seed(seed)
    adapted = get_peft_model(copy.deepcopy(model), config).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.15)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted
