"""The recipe sections that the services use."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from agent_rl_proto.settings import Names, Settings


class ModelSettings(Settings):
    name: str = Field("HuggingFaceTB/SmolLM2-135M-Instruct", min_length=1)
    """A hub name, a folder, or an earlier run's `model/`."""
    device: str = "auto"
    """A torch device. `auto` takes CUDA, then MPS, then the CPU."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 on a GPU that has it. Trained weights are always kept in float32."""
    lora_rank: int = Field(16, ge=0)
    """0 trains all weights."""
    lora_alpha: PositiveInt = 32
    """The adapter is scaled by alpha / rank."""


class EngineSettings(Settings):
    kind: Literal["local"] = "local"
    """`local` samples with transformers, in the learner's process."""
    max_batch: PositiveInt = 128
    """The most turns sampled at once."""
    cache_tokens: PositiveInt = 8192
    """The size of the key-value cache. It grows past this only if the turns in progress need it to."""


class ExampleCall(Settings):
    name: str
    arguments: dict[str, Any]
    result: str


class Example(Settings):
    question: str
    calls: list[ExampleCall] = []
    answer: str


class RolloutSettings(Settings):
    group_size: PositiveInt = 8
    """Episodes a task."""
    temperature: float = Field(1.0, gt=0)
    """For sampling, and so for the learner's log-probabilities too."""
    format: Literal["auto", "hermes", "line"] = "auto"
    """How calls are written. `auto` is `hermes` if the chat template knows tool calls, and otherwise `line`."""
    system_prompt: str = ""
    """Goes before the description of the tools."""
    examples: list[Example] = []
    """Worked episodes for the prompt. One that calls a tool which is not in use is left out."""
    repeat_question: bool = False
    """Say a text prompt again after each turn's results. A small model answers better with the question in view."""
    stop: Names = []
    """Strings that end a turn, besides the end token."""
    max_turns: PositiveInt = 4
    """Turns an episode."""
    max_turn_tokens: PositiveInt = 512
    """Sampled tokens a turn."""
    max_context_tokens: PositiveInt | None = None
    """Context and reply together. By default, the model's window."""
    max_observation_tokens: PositiveInt = 1024
    """A longer tool result is cut, and the cut is marked."""
    on_long_observation: Literal["cut", "stop"] = "cut"
    """Whether the episode goes on after a cut."""
    max_staleness: Literal[0] = 0
    """Every episode is sampled by the weights that learn from it."""
    concurrency: PositiveInt = 128
    """The most episodes in flight."""


class RewardSettings(Settings):
    use: Names = ["exact_match"]
    """`exact_match`, `f1` or `file.py:function`. Their scores are summed."""
    success_at: float = 1.0
    """The total reward at which an episode counts as a success."""
    timeout_s: PositiveFloat = 300
    """A function that takes longer leaves the episode unscored."""
