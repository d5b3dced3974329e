"""A few steps of REINFORCE that teach a model to answer briefly. kvtier makes the rollouts.

python examples/reinforce.py [MODEL [STEPS]]
"""

import asyncio
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from engine import Engine, SamplingParams

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = int(sys.argv[2]) if len(sys.argv) > 2 else 5
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def logprobs_of(model, prompt, reply):
    tokens = torch.tensor([prompt + reply[:-1]])
    logits = model(tokens, logits_to_keep=len(reply)).logits[0]
    return logits.log_softmax(-1)[range(len(reply)), reply]


async def main():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    prompt = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        QUESTION, add_generation_prompt=True, return_dict=False
    )
    async with Engine(MODEL, load_format="none", dtype="float32", disk_cache=0) as engine:
        for step in range(STEPS):
            await engine.update_weights(model.state_dict(), version=f"step {step}")
            await engine.wake()
            params = SamplingParams(n=8, max_tokens=24, temperature=1, logprobs=0, seed=step)
            rollouts = await engine.generate_all(prompt, params)
            await engine.sleep()  # the trainer may now have the device's memory

            lengths = torch.tensor([float(len(rollout.token_ids)) for rollout in rollouts])
            advantages, drift = (lengths.mean() - lengths) / (lengths.std() + 1e-6), 0.0
            for rollout, advantage in zip(rollouts, advantages, strict=True):
                ours = logprobs_of(model, prompt, rollout.token_ids)
                sampled = torch.tensor([entry.logprob for entry in rollout.logprobs])
                drift = max(drift, (ours - sampled).abs().max().item())
                (-advantage * ours.sum() / lengths.sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
            print(
                f"{rollouts[0].weights_version}: {lengths.mean():.1f} tokens a reply, "
                f"logprobs within {drift:.6f} of the trainer's"
            )


asyncio.run(main())
