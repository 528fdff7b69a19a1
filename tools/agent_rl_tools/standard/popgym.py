"""POPGym's card game HigherLower. The package has only numbers for cards and guesses, so the text is ours."""

from popgym.envs import higher_lower

from agent_rl_proto.records import Ending, Task
from agent_rl_tools.decorator import tool
from agent_rl_tools.environment import Environment
from agent_rl_tools.results import ToolResult
from agent_rl_tools.standard.game import Setup, final_rewards, first_command

_GAMES = ("HigherLowerEasy", "HigherLowerMedium", "HigherLowerHard")
_GUESSES = ("higher", "lower")
"""In the order of the package's action numbers."""


class HigherLower(Environment):
    """One pass through a shuffled deck. The agent guesses whether each card is higher than the one before."""

    def open(self, task: Task, seed: int) -> ToolResult:
        setup = Setup(task, "popgym")
        if setup.game not in _GAMES:
            raise ValueError(f"'{setup.game}' is not supported. The supported POPGym games are {', '.join(_GAMES)}")
        self._reward = setup.choose("reward", "package", "win")
        setup.reject_other_options("has no options of its own")
        self._game = getattr(higher_lower, setup.game)()
        self._turns = self._lead = 0
        return self._result(self._game.reset(seed=setup.seed)[0])

    @tool(takes_text=True, deterministic=True)
    def act(self, text: str) -> ToolResult:
        """Guess higher or lower."""
        guess = first_command(text)
        is_illegal = guess not in _GUESSES
        rank, reward, terminated, _, _ = self._game.step(0 if is_illegal else _GUESSES.index(guess))
        if is_illegal:  # The package has no illegal move. It counts as a wrong guess, so that it is never the best one.
            reward = -1 / self._game.deck_size
        self._turns += 1
        self._lead += round(reward * self._game.deck_size)
        return self._result(rank, reward if self._reward == "package" else None, done=terminated, is_error=is_illegal)

    def score(self, ending: Ending, final_text: str | None) -> dict[str, float]:
        left = self._game.deck_size - 1 - self._turns
        rewards = final_rewards(not left and self._lead > 0, self._reward)
        if left and self._reward == "package":  # A losing policy would otherwise learn to end its games early.
            rewards["forfeit"] = -left / self._game.deck_size
        return rewards

    def _result(
        self, rank: int, reward: float | None = None, *, done: bool = False, is_error: bool = False
    ) -> ToolResult:
        # The seed fixes the order of the cards, so the lead matters to what follows only if a win is what pays.
        state = f"{self._turns}" if self._reward == "package" else f"{self._turns},{self._lead}"
        return ToolResult(f"Card: {rank + 1}", reward=reward, state_key=state, done=done, is_error=is_error)


def environment(entry: str) -> type[Environment]:
    return HigherLower
