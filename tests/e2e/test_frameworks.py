"""Trains the agents of docs/frameworks.md, with the real frameworks, on a tiny model that sometimes calls a tool."""

import json
import re
from pathlib import Path

import pytest
import torch

import agent_rl
from agent_rl_services.chat.tokenizer import ChatTokenizer
from tests.support import tiny

PAGE = (Path(__file__).parents[2] / "docs" / "frameworks.md").read_text()
AGENTS = dict(re.findall(r"^## (.*?)\n.*?```python\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
MOVES = ["price: apple", 'final_answer: {"answer": "3"}', "3"]
# smolagents writes call ids into its prompts, so its second turns differ from run to run. Each wins half of the time,
# and the test needs a win and a loss among them. This size gives 32 second turns, so that chance does not decide it.
GROUP_SIZE = 64


@pytest.fixture(scope="module")
def shopkeeper(tmp_path_factory):
    """A random model whose turn is nearly always one of the moves, each a single token, and then its end token."""
    folder, tokenizer = tmp_path_factory.mktemp("shopkeeper"), tiny.build_tokenizer()
    tokenizer.add_tokens(MOVES)
    moves = tokenizer.convert_tokens_to_ids(MOVES)
    model = tiny.build_model(vocab_size=len(tokenizer), initializer_range=0.02, max_position_embeddings=8192)
    with torch.no_grad():
        embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        embedding[:, 0] = 1
        embedding[moves, 0] = -1
        head[moves, 0], head[model.config.eos_token_id, 0] = 4, -4
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_the_page_has_every_framework():
    assert list(AGENTS) == ["OpenAI Agents SDK", "Pydantic AI", "LangGraph", "smolagents", "Anthropic SDK"]


@pytest.mark.slow
@pytest.mark.parametrize("framework", AGENTS)
def test_an_agent_calls_its_tool_and_trains(framework, shopkeeper, project, monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    project.write("agent.py", AGENTS[framework])
    project.write("recipe.toml", re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1])
    project.write("tasks.jsonl", json.dumps({"question": "What does an apple cost?", "answer": "3"}))
    project.train(
        model__name=shopkeeper,
        tasks__eval=project.folder / "tasks.jsonl",
        rollout__max_turns=2,
        rollout__max_turn_tokens=8,
        rollout__group_size=GROUP_SIZE,
        learn__steps=1,
        learn__tasks_per_step=1,
    )
    (step,) = project.metrics()
    assert (step["episodes"], step["failed"], step["unscored"]) == (GROUP_SIZE, 0, 0)
    assert step["grad_norm"] > 0 and step["logprob_gap"] < 1e-4
    with agent_rl.ReplayStore(project.run) as store:
        episodes = list(store.episodes("series = 'train'"))
    assert {episode.reason for episode in episodes} <= {"done", "max_turns"}
    tokenizer = ChatTokenizer.load(shopkeeper)
    solved = [episode for episode in episodes if episode.reward == 1 and episode.turns[0].text == MOVES[0]]
    assert solved
    for episode in solved:
        first, second = episode.turns
        assert episode.messages[second.message_index - 1].content.endswith("3")
        assert "What does an apple cost?" in tokenizer.decode(second.context.ids())
        if framework != "smolagents":
            assert second.context.ids()[: first.sequence.size] == first.sequence.ids()
