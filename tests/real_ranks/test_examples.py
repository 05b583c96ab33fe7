"""The examples and the README's code, started as a user would start them."""

import json
import re

import pytest

from tests.support.launch import ROOT, torchrun


def test_the_readme(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "readme.py").write_text("".join(blocks))
    output = torchrun(2, tmp_path / "readme.py")
    assert "[{'rank': 0, 'loss': 0.5}, {'rank': 1, 'loss': 0.5}]" in output
    assert re.search(r"{'loss': 0.5}.*\[1, 2, 3\]", output, re.DOTALL), output


def test_demo():
    assert "step 4: gathered from 2 ranks" in torchrun(2, "examples/demo.py")


@pytest.mark.slow
def test_train_digits():
    pytest.importorskip("sklearn")
    accuracies = re.findall(r"accuracy ([\d.]+)", torchrun(2, "examples/train_digits.py"))
    assert len(accuracies) == 4 and float(accuracies[-1]) > 0.9


@pytest.mark.slow
def test_faults():
    output = torchrun(3, "examples/faults.py")
    for expected in [
        "DeadlineError: .*waiting for rank 2,",
        r'rank 2, in the main thread:\n  File ".*faults.py", line \d+',
        r"Where it is\nThread MainThread.*\n.*faults.py",
        r"survivors, \[0, 1\], go on\n\[0, 1\]",
        "RemoteError: .*failed on rank 2",
        r"still works\n\[0, 1, 2\]",
        r"MismatchError: .*\n.*\n  rank 2: barrier\(\)",
        "PeerLostError: .*needs rank 2,",
    ]:
        assert re.search(expected, output), output


@pytest.mark.slow
def test_rollouts():
    output = torchrun(3, "examples/rollouts.py")
    assert "best arm 2" in output and "Error" not in output, output


KILLED_AT_THE_TENTH_ROLLOUT = """
import itertools, os, runpy, signal, sys
import torch

def bernoulli(chances, real=torch.bernoulli, counts=itertools.count(1)):
    if os.environ["RANK"] == "1" and next(counts) == 10:
        os.kill(os.getpid(), signal.SIGKILL)
    return real(chances)

torch.bernoulli = bernoulli
sys.path.insert(0, "examples")
runpy.run_path("examples/rollouts.py")
"""


@pytest.mark.slow
def test_rollouts_when_a_rank_is_killed(tmp_path):
    (tmp_path / "killed.py").write_text(KILLED_AT_THE_TENTH_ROLLOUT)
    output = torchrun(3, "-m", "asyncobj", "--max-lost", 1, tmp_path / "killed.py")
    assert "going on without ranks [1]" in output and "{1: 9, 2: 191}" in output, output
    assert "best arm 2" in output and "Error" not in output, output


KILLED_AT_THE_SECOND_BATCH = """
import itertools, os, runpy, signal, sys
from transformers import GenerationMixin

def generate(*args, real=GenerationMixin.generate, counts=itertools.count(1), **kwargs):
    if os.environ["RANK"] == "2" and next(counts) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return real(*args, **kwargs)

GenerationMixin.generate = generate
sys.path.insert(0, "examples")
runpy.run_path("examples/generate.py", run_name="__main__")
"""


@pytest.mark.slow
def test_generate(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(ROOT / "examples")
    from generate import load

    try:
        answer = load("cpu")
    except OSError as error:
        pytest.skip(f"the model cannot be had: {error}")
    samples = (ROOT / "examples" / "prompts.jsonl").read_text().splitlines()
    alone = [answer([json.loads(line)])[0] for line in samples]
    records = [json.loads(line) | {"id": n} for n, line in enumerate(samples * 3)]
    expected = [record | {"id": n} for n, record in enumerate(alone * 3)]
    prompts, answers = tmp_path / "prompts.jsonl", tmp_path / "answers.jsonl"
    prompts.write_text("".join(json.dumps(record) + "\n" for record in records))
    assert len({record["answer"] for record in expected}) > 1

    def written():
        lines = answers.read_text().splitlines()
        return sorted(map(json.loads, lines), key=lambda record: record["id"])

    (killed := tmp_path / "killed.py").write_text(KILLED_AT_THE_SECOND_BATCH)
    output = torchrun(
        4, "-m", "asyncobj", "--max-lost", 1, killed, prompts, answers, RES_OPTIONS=""
    )
    assert "rank 2 was killed by SIGKILL" in output, output
    assert written() == expected

    lines = answers.read_text().splitlines(keepends=True)
    answers.write_text(kept := "".join(lines[:63]) + lines[63][:9])
    output = torchrun(2, "examples/generate.py", prompts, answers, RES_OPTIONS="")
    assert written() == expected and answers.read_text().startswith(kept[:-9])
    assert re.search(r"prompts: 100%.* 72/72", output), output


@pytest.mark.slow
def test_evaluate_sentiment(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(ROOT / "examples")
    from evaluate_sentiment import MODEL, TEXTS

    try:
        classify = transformers.pipeline("text-classification", MODEL, device="cpu")
    except OSError as error:
        pytest.skip(f"the model cannot be had: {error}")
    torchrun(2, "examples/evaluate_sentiment.py", tmp_path / "out.jsonl", RES_OPTIONS="")
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert len(TEXTS) % 2 and {line["rank"] for line in lines} == {0, 1}
    assert sorted((line["index"], line["label"]) for line in lines) == [
        (index, output["label"]) for index, output in enumerate(classify(TEXTS))
    ]
