"""Generation over prompts of very uneven length. Each rank takes a prompt whenever it is free.

torchrun --standalone --nproc-per-node 3 examples/generate.py [completions.json]
"""

import json
import sys
from pathlib import Path

import torch.distributed as dist
from common import start
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from asyncobj import Channel

MODEL = "distilbert/distilgpt2"
TOPICS = ["rain", "chess", "bread", "trains", "owls", "jazz", "maps", "tides", "clocks"]
# Every fourth prompt is forty times as long as the others.
PROMPTS = [f"Let me tell you about {t}. " * (1 if i % 4 else 40) for i, t in enumerate(TOPICS)]


def load(device):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device)

    def complete(prompt):
        inputs = tokenizer(prompt + "The", return_tensors="pt").to(device)
        tokens = model.generate(**inputs, max_new_tokens=8, pad_token_id=tokenizer.eos_token_id)
        return tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :])

    return complete


def main(path="completions.json"):
    complete, channel = load(start()), Channel()
    with tqdm(total=len(PROMPTS), desc="prompts", disable=channel.rank != 0) as bar:
        completions = channel.map(complete, PROMPTS, progress=bar.update).wait()
    if channel.rank == 0:
        Path(path).write_text(json.dumps(completions, indent=1))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
