"""The loss slot: one loss a token. The learner adds them up, so a loss never sees padding, trees or micro-batches."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from agent_rl.methods.registry import method

if TYPE_CHECKING:
    from torch import Tensor

_MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class Tokens:
    """The agent's own tokens in some turns, end to end. Each tensor has one entry a token."""

    logprobs: "Tensor"
    """Under the weights being trained. Only this one carries a gradient."""
    behaviour_logprobs: "Tensor"
    """Under the weights that sampled them."""
    advantages: "Tensor"


@method("loss", "advantages", scales_with_advantage=True)
def ppo(
    tokens: Tokens, clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2, clip_high: Annotated[float, Field(ge=0)] = 0.28
) -> "Tensor":
    """The policy gradient, with the probability ratio clipped to [1 - clip_low, 1 + clip_high]."""
    ratio = (tokens.logprobs - tokens.behaviour_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    return -(ratio * tokens.advantages).minimum(ratio.clamp(1 - clip_low, 1 + clip_high) * tokens.advantages)


@method("loss", scales_with_advantage=True)
def sft(tokens: Tokens) -> "Tensor":
    """Imitation. With no advantages, a successful episode has weight 1 and any other 0."""
    return -tokens.advantages * tokens.logprobs


def kl_k3(logprobs: "Tensor", reference_logprobs: "Tensor") -> "Tensor":
    """An estimate of the KL divergence from the reference that is never negative."""
    log_ratio = (logprobs - reference_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return ((-log_ratio).exp() + log_ratio - 1).clamp(max=10)
