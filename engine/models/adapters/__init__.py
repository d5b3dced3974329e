"""LoRA and prompt adapters. Internal."""
