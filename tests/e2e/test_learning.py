"""A random model learns a two-turn task from rewards alone: open the door that is named, then say what was there."""

import json

from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import agent_rl
from tests import tiny

DOORS = """
import zlib
from agent_rl_tools import tool

calls = iter(range(10**9))

@tool
def peek(door: str) -> str:
    return ["red", "blue"][zlib.crc32(str(next(calls) ** 3).encode()) % 2]

def score(episode, task):
    seen = [message.content for message in episode.messages if message.role == "tool"]
    return episode.turns[0].text == f"peek: {task.prompt};" and episode.answer in seen[:1]
"""


def save_random_model(folder):
    """Each move is one token, so that a model with no training stumbles on a success now and then."""
    moves = ["peek: left;", "peek: right;", "answer: red;", "answer: blue;"]
    words = ["?", "<|im_start|>", "<|im_end|>", "left", "right", "red", "blue", *moves]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex("|".join([*moves, *words[3:7]])), "removed", invert=True)
    backend.add_special_tokens(words[1:3])
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=tiny.CHATML).save_pretrained(folder)
    tiny.build_model(vocab_size=len(words), initializer_range=0.05).save_pretrained(folder)
    return folder


def test_a_tiny_model_learns_a_two_turn_task_with_no_demonstrations(project):
    project.write("doors.py", DOORS)
    for name, repeats in (("tasks.jsonl", 1), ("held.jsonl", 50)):
        project.write(name, *(json.dumps({"question": door}) for door in ["left", "right"] * repeats))
    summary = project.train(
        model__name=save_random_model(project.folder / "random"),
        model__lora_rank=0,
        tasks__eval=project.folder / "held.jsonl",
        tools__use=[f"{project.folder}/doors.py"],
        reward__use=[f"{project.folder}/doors.py:score"],
        rollout__stop=[";"],
        rollout__max_turn_tokens=1,
        rollout__max_turns=2,
        rollout__group_size=32,
        learn__steps=150,
        learn__schedule="linear",
        learn__learning_rate=2e-3,
        learn__entropy_weight=0.01,
        eval__temperature=1.0,
    )
    with agent_rl.ReplayStore(project.run) as store:
        assert list(store.stats()["by_source"]) == ["sampled"]
    assert summary["eval_before"] < 0.1
    # Ignoring either the question or the tool's result would score 0.5 at best.
    assert summary["eval_after"] >= 0.9
