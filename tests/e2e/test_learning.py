"""A random model learns a two-turn task from rewards alone: open the door that is named, then say what was there."""

import json

import pytest

import agent_rl
from tests.e2e.one_token_model import save_one_token_model

DOORS = """
from agent_rl_tools import Environment, tool

class Doors(Environment):
    def open(self, task, seed):
        self.colour = task.data["colour"]

    @tool
    def peek(self, door: str) -> str:
        return self.colour

def score(episode, task):
    seen = [message.content for message in episode.messages if message.role == "tool"]
    return episode.turns[0].text == f"peek: {task.prompt};" and episode.answer in seen[:1]
"""


def save_random_model(folder):
    moves = ["peek: left;", "peek: right;", "answer: red;", "answer: blue;"]
    return save_one_token_model(folder, ["left", "right", "red", "blue"], moves)


@pytest.mark.slow
def test_a_tiny_model_learns_a_two_turn_task_with_no_demonstrations(project):
    project.write("doors.py", DOORS)
    tasks = [{"question": door, "colour": colour} for door in ["left", "right"] for colour in ["red", "blue"]]
    project.write("tasks.jsonl", *map(json.dumps, tasks))
    summary = project.train(
        model__name=save_random_model(project.folder / "random"),
        model__lora_rank=0,
        tasks__eval=project.folder / "tasks.jsonl",
        tools__use=[f"{project.folder}/doors.py"],
        reward__use=[f"{project.folder}/doors.py:score"],
        rollout__stop=[";"],
        rollout__max_turn_tokens=1,
        rollout__max_turns=2,
        rollout__group_size=16,
        learn__tasks_per_step=4,
        learn__steps=150,
        learn__schedule="linear",
        learn__learning_rate=4e-3,
        learn__entropy_weight=0.01,
        eval__temperature=1.0,
        eval__samples=25,
    )
    with agent_rl.ReplayStore(project.run) as store:
        assert list(store.stats()["by_source"]) == ["sampled"]
    assert summary["eval_before"] < 0.1
    # Ignoring either the question or the tool's result would score 0.5 at best.
    assert summary["eval_after"] >= 0.9
