"""The failures of tools and environments that the policy is not shown."""

from agent_rl_proto.failures import Outage
from agent_rl_proto.redaction import redact
from agent_rl_proto.utils.text import clean_text

MAX_ERROR_CHARACTERS = 500
_TAIL_CHARACTERS = 150
RUN_STOPPED_PREFIX = "The run cannot go on: "
"""The prefix of the status details with which our tool server passes RunStopped on to its client."""


class ToolUnavailable(Outage):
    """A tool's infrastructure failed. The policy is not shown this: the call or the whole episode is retried."""


class ToolLost(ToolUnavailable):
    """A service disappeared during a request, or no longer has an instance. The episode may still be resumed."""


class NoInstance(ToolLost):
    """The request is known not to have run, since its instance was already gone."""


class CallInDoubt(ToolUnavailable):
    """It is unknown whether a call has run, and it must not run twice."""


class StatusError(ToolUnavailable):
    """A request ended in a gRPC status other than OK. The code is a string, so the tool process needs no gRPC."""

    def __init__(self, code: str, details: str) -> None:
        self.code, self.details = code, brief(details)
        super().__init__(f"{self.details.removesuffix('.')} ({code})")

    @classmethod
    def too_large(cls, size: int, limit: int) -> "StatusError":
        """Return the error for a response that is over the size limit, in the words by which gRPC reports one."""
        return cls("RESOURCE_EXHAUSTED", f"the response is larger than max ({size:,} vs. {limit:,} bytes)")

    @property
    def is_too_large(self) -> bool:
        """Whether the request or the response was rejected for its size."""
        return self.code == "RESOURCE_EXHAUSTED" and "larger than max" in self.details


class ScoreFailed(Exception):
    """An environment could not score an episode, for a reason other than an outage. It gets the reward floor."""


def brief(message: str) -> str:
    """Remove secrets from an error message and shorten it. Its end is kept, since that names the line that raised."""
    message = redact(message)
    if len(message) > MAX_ERROR_CHARACTERS:
        message = f"{message[: MAX_ERROR_CHARACTERS - _TAIL_CHARACTERS - 3]}...{message[-_TAIL_CHARACTERS:]}"
    return clean_text(message)
