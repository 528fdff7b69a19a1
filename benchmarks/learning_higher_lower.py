"""The history function of `learning_higher_lower.toml`."""

from agent_rl_proto.records import Message

# On a 7, both guesses are equally good, so these teach only the format. `rollout.examples` would start each reply with
# a label, which the policy would then have to sample in every turn.
_EXAMPLES = [
    Message("user", "Card: 7"),
    Message("assistant", "lower"),
    Message("user", "Card: 7"),
    Message("assistant", "higher"),
]


def examples_and_last_card(messages: list[Message]) -> list[Message]:
    """Hide the earlier turns. The policy then cannot count cards, but all of its contexts are short."""
    return [messages[0], *_EXAMPLES, messages[-1]]
