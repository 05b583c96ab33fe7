"""Answers the prompts of a JSON Lines file that only rank 0 has. Run it again to resume.

torchrun --standalone --nproc-per-node 3 examples/generate.py [PROMPTS [ANSWERS]]

A prompt that fails or hangs costs only its own answer. With `-m asyncobj --max-lost 1` before the
script's name, the run also survives the loss of any rank but 0.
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
PROMPTS = Path(__file__).with_name("prompts.jsonl")
ANSWERS = Path("answers.jsonl")


def load(device):
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device)

    def answer(records):
        prompts = [record["prompt"] for record in records]
        inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
        tokens = model.generate(**inputs, max_new_tokens=8, pad_token_id=tokenizer.eos_token_id)
        texts = tokenizer.batch_decode(
            tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True
        )
        return [{"id": r["id"], "answer": text} for r, text in zip(records, texts, strict=True)]

    return answer


def answered_ids(path):
    """A run that was killed may have left half a line, which is cut off."""
    with path.open("ab+") as file:
        file.seek(0)
        lines = [line for line in file if line.endswith(b"\n")]
        file.truncate(sum(map(len, lines)))
    return {json.loads(line)["id"] for line in lines}


def main(prompts=PROMPTS, answers=ANSWERS):
    answer, channel, done, todo = load(start()), Channel(), set(), []
    if channel.rank == 0:
        done = answered_ids(answers)
        with prompts.open() as lines:
            todo = [record for record in map(json.loads, lines) if record["id"] not in done]
    results = channel.imap(
        answer,
        todo,
        ordered=False,
        batch_size=4,
        item_timeout=120,
        max_retries=1,
        return_exceptions=True,
    )
    if channel.rank != 0:
        list(results)  # This runs prompts until the job ends.
        return
    with answers.open("a", buffering=1) as out:
        for index, result in tqdm(results, "prompts", len(done) + len(todo), initial=len(done)):
            if isinstance(result, Exception):  # The next run tries that prompt again.
                tqdm.write(f"No answer to prompt {todo[index]['id']}. {result}", file=sys.stderr)
            else:
                out.write(json.dumps(result) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
    dist.destroy_process_group()
