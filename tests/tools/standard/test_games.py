"""Whole episodes against the real packages."""

import asyncio
import re
import shutil
from dataclasses import replace
from itertools import pairwise

import psutil
import pytest

from agent_rl.tasks.reader import read_tasks
from agent_rl_proto.errors import UserError
from agent_rl_proto.records import Ending
from agent_rl_services.chat.seats import seen_by
from agent_rl_tools.standard.game import Setup
from tests.support.outside import require

pytestmark = pytest.mark.outside


def replies(episode):
    return [message.content for message in episode.messages if message.role == "user"]


def halving(form, high):
    def move(episode):
        low, top = 1, high
        for turn, reply in zip(episode.turns, replies(episode)[1:], strict=True):
            guess = int(re.search(r"\d+", turn.text)[0])
            low, top = (guess + 1, top) if "higher" in reply else (low, guess - 1)
        return form % ((low + top) // 2)

    return move


async def test_textworld(games, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "textworld://custom?world_size=2&nb_objects=3&quest_length=3"
    async with games(source, rollout__max_turns=9) as world:
        task = world.train[0]
        won = await world.solve(task)
        gold = [turn.text for turn in won.turns]
        assert (won.success, won.total_reward, [turn.reward for turn in won.turns]) == (True, 1, [0, 0, 1])
        assert len({turn.state for turn in won.turns}) == 3
        assert all(len(reply) < 900 and ">" not in reply and "$$" not in reply for reply in replies(won))

        mistakes = ["save", "Transcripts on", "quit", "fly\\", "look. save\nscript", "i then restart"]
        late = await world.play(task, *mistakes, *(f"> {move.capitalize()}." for move in gold))
        assert replies(late)[1:5] == [*["That command is not allowed."] * 3, "That's not a verb I recognise."]
        assert (late.success, replies(late)[-3:]) == (True, replies(won)[-3:])
        assert not list(tmp_path.iterdir())

        lost = await world.play(task, "\n".join(gold))
        assert (lost.ending, lost.success, lost.total_reward) == (Ending.TRUNCATED, False, 0)
        task.data["options"] |= {"reward": "intermediate", "actions": True}
        helped = await world.solve(task)
        assert [turn.reward for turn in helped.turns] == pytest.approx([1 / 3] * 3)
        assert gold[0] in replies(helped)[0].rpartition("Commands: ")[2]


async def test_a_gold_path_does_not_ask_again_for_what_the_first_observation_shows(games):
    require(shutil.which("java"), "Java is not installed")
    async with games("textworld-express://mapreader?numLocations=3&maxDistanceApart=1&includeDoors=0") as world:
        won = await world.solve(world.train[0])
    assert (won.success, won.turns[0].text) == (True, "read map")


async def test_textworld_express(games):
    require(shutil.which("java"), "Java is not installed")
    source = "textworld-express://twc?numLocations=1&numItemsToPutAway=1&includeDoors=0"
    async with games(source, rollout__max_turns=4) as world:
        tasks = [*world.train[:3], *world.held_out[:3]]
        won = await asyncio.gather(*map(world.solve, tasks))
        assert [(episode.success, episode.total_reward) for episode in won] == [(True, 1)] * 6
        assert all("pick up objects" in replies(episode)[0] for episode in won)
        take = won[0].turns[0].text
        half = await world.play(tasks[0], "dance", f"{take.capitalize()}.", "inventory")
        assert "Unknown action" in replies(half)[1]
        assert ([turn.reward for turn in half.turns], half.success) == ([0, 0.5, 0, 0], False)

        def kill_java_once(episode):
            if len(episode.turns) == 1 and not killed:
                tool_processes = [p for p in psutil.Process().children() if "server.worker" in " ".join(p.cmdline())]
                killed.extend(java for p in tool_processes for java in p.children() if java.name() == "java")
                killed[0].kill()
            return won[0].turns[len(episode.turns)].text

        killed = []
        again = await world.play(tasks[0], kill_java_once)
        assert (len(killed), replies(again), again.success) == (1, replies(won[0]), True)


async def test_gem(games):
    sources = [f"gem://game:{name}-v0-easy" for name in ("GuessTheNumber", "Game2048", "Mastermind")]
    async with games([f"{source}?count=8" for source in sources], rollout__max_turns=6) as gem:
        won = await asyncio.gather(*(gem.play(task, halving(r"\boxed{%d}", 10)) for task in gem.train[:8]))
        assert {(episode.success, episode.total_reward) for episode in won} == {(True, 1)}
        number = int(re.search(r"\d+", won[0].turns[-1].text)[0])
        near = number + 1 if number < 10 else 9
        lost = await gem.play(gem.train[0], rf"\boxed{{{near}}}")
        assert (lost.success, lost.total_reward) == (False, pytest.approx(1 - 1 / 9))
        illegal = await gem.play(gem.train[0], "five")
        assert (illegal.ending, illegal.success, illegal.total_reward) == (Ending.TERMINATED, False, -0.1)
        (only_wins := gem.train[0]).data["options"]["reward"] = "win"
        assert (await gem.play(only_wins, rf"\boxed{{{near}}}")).total_reward == 0
        assert (await gem.play(only_wins, rf"\boxed{{{number}}}")).total_reward == 1

        # 2048 draws from the global generator at each step, and shows its board only beside the observation.
        moves = [rf"\boxed{{{move}}}" for move in ("left", "up", "right", "down", "left", "up")]
        slid = await asyncio.gather(*(gem.play(gem.train[8 + n % 2], *moves) for n in range(6)))
        assert len({tuple(replies(episode)) for episode in slid}) == 2
        assert all(reply.count("\n") >= 4 for reply in replies(slid[0]))
        assert (slid[0].reason, slid[0].reward) == ("max_turns", -0.1)


async def test_a_wrong_option_stops_the_run_before_it_starts(games):
    with pytest.raises(UserError, match=r"has no option 'max_turn'\. Did you mean 'max_turns'"):
        async with games("gem://game:GuessTheNumber-v0-easy?max_turn=3"):
            pass


async def test_textarena(games):
    names = ["GuessTheNumber-v0-train?", "Nim-v0?piles=[1,1]&", "Nim-v0?piles=[1,1]&opponent=self&", "TicTacToe-v0?"]
    async with games([f"textarena://{name}count=2" for name in names], rollout__max_turns=5) as arena:
        guess, _, second, first, both, _, noughts, _ = arena.train
        won = await arena.play(guess, halving("%d", 20))
        assert (won.success, won.total_reward) == (True, 1)
        assert all(len(reply) < 60 for reply in replies(won)[1:])
        number = int(won.turns[-1].text)
        lost = await arena.play(guess, f"[{number + 1 if number < 20 else 19}]", "nonsense")
        assert (lost.ending, lost.success, lost.total_reward) == (Ending.TERMINATED, False, pytest.approx(1 - 1 / 19))

        def take_what_is_left(episode):
            return f"[{re.search(r'pile (.): 1', replies(episode)[-1])[1]} 1]"

        # With two piles of one, whoever moves second wins.
        played = [await arena.play(task, take_what_is_left) for task in (second, first)]
        assert [(episode.success, episode.total_reward) for episode in played] == [(True, 1), (False, -1)]
        assert (await arena.play(second, "[5 5]")).total_reward == -1
        rambled = await arena.play(second, "a " * 5000)
        assert (rambled.ending, rambled.total_reward) == (Ending.TRUNCATED, -1)

        itself = await arena.play(both, take_what_is_left)
        assert [(turn.agent, turn.reward) for turn in itself.turns] == [("player_0", -1), ("player_1", 1)]
        assert "Welcome to Nim, Player 1" in seen_by(itself, "player_1").messages[0].content

        def first_free_cell(episode):
            return re.search(r"\[\d\]", replies(episode)[-1].rpartition("Available Moves")[2])[0]

        finished = await arena.play(noughts, first_free_cell)
        assert (finished.reason, "invalid" in " ".join(replies(finished))) == ("done", False)
        assert finished.success == (finished.total_reward == 1)


def walk_the_lake(task):
    """Return the shortest way to the goal, by a breadth-first search in the package's own table of transitions."""
    import gymnasium

    table = gymnasium.make("FrozenLake-v1", desc=lake_map(task), is_slippery=False).unwrapped.P
    ways = [(0, [])]
    for cell, moves in ways:
        for action, move in enumerate(["left", "down", "right", "up"]):
            ((_, following, reward, done),) = table[cell][action]
            if reward:
                return [*moves, move]
            if not done and following not in dict(ways):
                ways.append((following, [*moves, move]))
    raise AssertionError("the map has no way to the goal")


def lake_map(task):
    from agent_rl_tools.standard.gymnasium import random_map

    return random_map(Setup(task, "gymnasium"))


async def test_frozen_lake(games):
    async with games("gymnasium://FrozenLake-v1?size=5&is_slippery=false", rollout__max_turns=20) as lakes:
        tasks = lakes.train[:8]
        won = [await lakes.play(task, *walk_the_lake(task)) for task in tasks]
        assert [(episode.success, episode.total_reward, episode.reason) for episode in won] == [(True, 1, "done")] * 8
        assert all(len({turn.state for turn in episode.turns}) == len(episode.turns) >= 8 for episode in won)

        task = next(task for task in lakes.train if lake_map(task)[0][1] == "H")
        fell = await lakes.play(task, "jump", "Up.", "right")
        assert replies(fell)[:3] == ["left: wall, down: ice, right: hole, up: wall"] * 3
        assert [turn.next_state for turn in fell.turns] == ["0,0", "0,0", "0,1"]
        assert (fell.ending, fell.success, fell.total_reward) == (Ending.TERMINATED, False, 0)
        stalled = await lakes.play(task, "left")
        assert (stalled.reason, stalled.success, stalled.total_reward) == ("max_turns", False, 0)


async def test_the_splits_of_frozen_lake_share_no_map_even_if_maps_are_few(games):
    source = "gymnasium://FrozenLake-v1?size=4&p=0.9&count=100"
    async with games(source) as lakes:
        splits = [lakes.train, lakes.held_out, read_tasks(f"{source}&split=validation").tasks]
    maps = [{tuple(lake_map(task)) for task in split} for split in splits]
    assert 3 < sum(map(len, maps)) == len(set.union(*maps)) < 200


async def test_higher_lower(games):
    def against_the_card(episode):
        return "Higher." if int(replies(episode)[-1].removeprefix("Card: ")) < 7 else "lower"

    async with games(["popgym://HigherLowerEasy?count=2", "popgym://HigherLowerHard?count=1"]) as decks:
        task = decks.train[0]
        won = await decks.play(task, against_the_card)
        cards = [int(reply.removeprefix("Card: ")) for reply in replies(won)]
        assert sorted(cards) == sorted([*range(1, 14)] * 4)
        expected = [(a != b) * (1 if (b > a) == (a < 7) else -1) / 52 for a, b in pairwise(cards)]
        assert [turn.reward for turn in won.turns] == pytest.approx(expected)
        assert (won.success, won.reason, len({turn.state for turn in won.turns})) == (True, "done", 51)

        illegal = await decks.play(task, "maybe")
        assert (illegal.success, illegal.total_reward) == (False, pytest.approx(-51 / 52))
        assert replies(illegal) == replies(won) != replies(await decks.play(decks.train[1], "lower"))
        longest = await decks.play(decks.train[2], against_the_card)
        assert (longest.success, longest.reason, len(longest.turns)) == (True, "done", 155)

        task.data["options"] = {"reward": "win"}
        paid_once = await decks.play(task, against_the_card)
        assert (paid_once.total_reward, any(turn.reward for turn in paid_once.turns)) == (1, False)

    async with games("popgym://HigherLowerEasy", rollout__max_turns=40) as decks:
        unfinished = await decks.play(decks.train[0], against_the_card)
        assert (unfinished.success, unfinished.total_reward) == (False, pytest.approx(sum(expected[:40]) - 11 / 52))
        assert sum(expected[:40]) > 0


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("gymnasium://Taxi-v3", "only supported Gymnasium game"),
        ("gymnasium://FrozenLake-v1?size=3", "'size' must be a whole number of at least 4"),
        ("gymnasium://FrozenLake-v1?p=1", "'p' from 0.6 to 0.9"),
        ("gymnasium://FrozenLake-v1?is_slipery=false", "'is_slipery' is not supported"),
        ("gymnasium://FrozenLake-v1?map_name=4x4", "'map_name' is not supported"),
        ("gymnasium://FrozenLake-v1?is_slippery=no", "'is_slippery' must be true or false"),
        ("popgym://BattleshipEasy", "supported POPGym games are"),
        ("popgym://HigherLowerEasy?num_decks=2", "'num_decks' is not supported"),
    ],
)
async def test_a_wrong_game_or_option_is_named(games, source, message):
    with pytest.raises(UserError, match=message):
        async with games(source):
            pass


async def test_reasoning_gym(games, tmp_path):
    sums = "reasoning-gym://chain_sum?max_terms=2&max_digits=1&count=30"
    others = ["reasoning-gym://spiral_matrix?count=1", "reasoning-gym://rearc?count=1"]
    async with games([sums, *others], tasks__eval_share=0, rollout__max_turn_tokens=2000) as gym:
        splits = [gym.train[:30], *(read_tasks(f"{sums}&split={name}").tasks for name in ("validation", "test"))]
        assert len({task.prompt for split in splits for task in split}) == 90
        grid = replace(gym.train[31], prompt="A grid, whose scorer compares tuples.")
        assert (await gym.solve(grid)).success
        task, answer = gym.train[0], gym.train[0].answers[0]
        right = [await gym.solve(task), await gym.play(task, f"Adding up gives this.\n\n**Answer:** {answer}")]
        assert [(episode.success, episode.total_reward) for episode in right] == [(True, 1)] * 2
        wrong = await gym.play(task, "<answer>777</answer>")
        assert (wrong.success, wrong.total_reward) == (False, 0)
        code = await gym.play(gym.train[30], f"<answer>open('{tmp_path}/written', 'w')</answer>")
        assert (code.total_reward, list(tmp_path.iterdir())) == (0, [])
