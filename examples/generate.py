"""Answers the prompts of a JSON Lines file that only rank 0 has. Run it again to resume.

torchrun --standalone --nproc-per-node 3 examples/generate.py examples/prompts.jsonl answers.jsonl

Under a launcher that leaves the others running, it also survives the loss of any rank but 0.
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


def load(device):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device)

    def answer(record):
        inputs = tokenizer(record["prompt"], return_tensors="pt").to(device)
        tokens = model.generate(**inputs, max_new_tokens=8, pad_token_id=tokenizer.eos_token_id)
        text = tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :])
        return {"id": record["id"], "answer": text}

    return answer


def answered_ids(path):
    """A run that was killed may have left half a line, which is cut off."""
    with path.open("ab+") as file:
        file.seek(0)
        lines = [line for line in file if line.endswith(b"\n")]
        file.truncate(sum(map(len, lines)))
    return {json.loads(line)["id"] for line in lines}


def main(prompts, answers):
    answer, channel = load(start()), Channel()
    options = {"ordered": False, "return_exceptions": True, "max_retries": 1}
    if channel.rank != 0:
        return list(channel.imap(answer, **options))
    done = answered_ids(answers)
    with prompts.open() as lines:
        total = sum(1 for _ in lines)
    with prompts.open() as lines, answers.open("a", buffering=1) as out:
        todo = (record for record in map(json.loads, lines) if record["id"] not in done)
        results = channel.imap(answer, todo, **options)
        for _, result in tqdm(results, "prompts", total, initial=len(done)):
            if isinstance(result, Exception):  # The next run tries that prompt again.
                tqdm.write(str(result), file=sys.stderr)
            else:
                out.write(json.dumps(result) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
    dist.destroy_process_group()
