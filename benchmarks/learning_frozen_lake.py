"""The history function of `learning_frozen_lake.toml`."""

from agent_rl_proto.records import Message

_PROMPT_MESSAGES = 13
"""The system prompt, and a question and an answer for each of the recipe's six examples."""


def examples_and_last_observation(messages: list[Message]) -> list[Message]:
    """Hide the earlier turns, which the small model would copy instead of reading the cells around it."""
    return [*messages[:_PROMPT_MESSAGES], messages[-1]]
