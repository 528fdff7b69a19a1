"""A causal language model that runs on prefix trees if its architecture allows."""

import copy
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from agent_rl_proto.errors import describe
from agent_rl_proto.image_tokens import plain_ids
from agent_rl_services.models.cpu.attention import CpuTreeAttention
from agent_rl_services.models.cpu.decoder_layer import plain_decoder_layers, speed_up_decoder_layers
from agent_rl_services.models.cpu.linear import speed_up_linear_layers
from agent_rl_services.models.cpu.matmul import has_bfloat16
from agent_rl_services.models.output_head import LogitTransform, use_float32_outputs
from agent_rl_services.models.tree import Indices, Segment, TokenTree
from agent_rl_services.models.tree_attention import TREE_ATTENTION, KeyValueStore, TreeAttention
from agent_rl_services.models.vision import Vision

logger = logging.getLogger(__name__)

_TEST_TOKENS = [3, 4, 5, 6, 7, 8]


@dataclass
class PolicyModel:
    """A transformers model with what the engine and the learner need to run it."""

    module: Any
    """A transformers model, or a peft model that wraps one."""
    dtype: torch.dtype = torch.float32
    tree_attention: type[TreeAttention] | None = None
    """The tree attention in use, or None if the model can only process plain sequences."""
    vision: Vision | None = None
    """The image encoder, which replicas share, or None for a text-only model."""
    cpu_speedups: bool = True
    """Whether the model and its KV cache may use the speed-ups in `models/cpu/`."""
    has_fused_layers: bool = False
    """Whether `speed_up` has replaced the decoder layers."""
    logit_transform: LogitTransform = LogitTransform(0)  # noqa: RUF009 - It is frozen.
    """What the model does to its head's outputs, which `prepare` finds out."""

    @property
    def device(self) -> torch.device:
        device: torch.device = self.module.device
        return device

    def trained_weights(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}

    def load_weights(self, weights: dict[str, Any]) -> None:
        with torch.no_grad():
            for name, weight in self.module.named_parameters():
                if name in weights:
                    weight.copy_(weights[name])

    def replica(self) -> "PolicyModel":
        """Return a copy for inference, which shares the frozen weights and has a snapshot of the trained ones."""
        shared = {id(weight): weight for weight in self.module.parameters() if not weight.requires_grad}
        return replace(self, module=copy.deepcopy(self.module, shared).requires_grad_(False).eval())

    @property
    def supports_chunked_prefill(self) -> bool:
        """Whether a sequence gives the same result when it is processed in chunks that share a KV cache."""
        scalings = " ".join(str(getattr(part, "rope_type", "")) for part in self.module.modules())
        takes_cache = self.tree_attention in (TreeAttention, CpuTreeAttention)
        return takes_cache and "dynamic" not in scalings and "longrope" not in scalings

    @property
    def longrope_threshold(self) -> int | None:
        """The length above which a LongRoPE model, such as Phi-3, uses other rotary frequencies. None for any other.

        transformers chooses the frequencies once for a forward pass, from its longest sequence. Sequences on the two
        sides of this length must therefore never share a pass or a KV cache.
        """
        rope = getattr(self.module.config.get_text_config(), "rope_parameters", None) or {}
        return int(rope["original_max_position_embeddings"]) if rope.get("rope_type") == "longrope" else None

    @torch.no_grad()
    def speed_up(self) -> None:
        """Install the fused CPU layers. Call this once the model is on its device and its frozen weights are final."""
        if not self.cpu_speedups or (self.dtype == torch.bfloat16 and not has_bfloat16()):
            return
        layers = plain_decoder_layers(self.module) if self.tree_attention else []
        expected = self._test_logits() if layers and not self.has_fused_layers else None
        speed_up_linear_layers(self.module, self.dtype, self.module.get_output_embeddings())
        speed_up_decoder_layers(layers, self.dtype)
        if expected is None:
            return
        hook = self.module.get_input_embeddings().register_forward_hook(lambda _, __, embeddings: embeddings.float())
        try:
            # A model can amplify rounding at one position, but a wrong layer changes every position.
            actual = self._test_logits()
            closest = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).argmin()
            self.require_close(actual[closest], expected[closest])
        except Exception as error:  # A later transformers may compute something else under the same names.
            logger.warning("The faster decoder layers do not support this model (%s).", describe(error))
            hook.remove()
            for layer in layers:
                del layer.forward, layer.fused
        else:
            self.has_fused_layers = True

    def _test_logits(self) -> Tensor:
        """Return the logits at the last three test tokens, which have enough context to depend on the attention."""
        attention = self.attention_for(TokenTree.of([_TEST_TOKENS]).segments)
        return self.logits(_TEST_TOKENS, range(len(_TEST_TOKENS))[-3:], attention)

    def enable_gradient_checkpointing(self, above_tokens: int = 0) -> None:
        """Recompute activations in the backward pass, for forward passes of more than `above_tokens` tokens.

        transformers' own switch works only in training mode, which would turn dropout on too.
        """
        for layer in self.module.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(_checkpoint_if_long, layer.forward, above_tokens)

    def autocast(self) -> AbstractContextManager[Any]:
        casts_itself = self.has_fused_layers and self.vision is None
        return torch.autocast(
            self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16 and not casts_itself
        )

    def logits(self, tokens: Sequence[int], rows: Sequence[int], tree: TreeAttention | None = None) -> Tensor:
        """Return float32 logits, [rows, vocabulary], for a few rows of a tree or of one plain sequence."""
        keep = torch.tensor(rows, dtype=torch.long, device=self.device)
        logits: Tensor = self._forward_row(tokens, keep, tree, logits_to_keep=keep).logits[0]
        return (logits if len(logits) == len(rows) else logits[keep]).float()  # Some models keep every row.

    def hidden_states(self, tokens: Sequence[int], rows: Sequence[int], tree: TreeAttention | None = None) -> Tensor:
        """Return the output head's inputs, [rows, hidden size], for rows of a tree or of one plain sequence."""
        keep = torch.tensor(rows, dtype=torch.long, device=self.device)
        return self._head_inputs(partial(self._forward_row, tokens, keep, tree))[keep]

    def tree_states(self, tree: TokenTree, nodes: Sequence[int]) -> Tensor:
        """Return the hidden states at some nodes of a whole tree, from one forward pass.

        Without tree attention, the paths to the leaves are the rows of a batch. They are padded on the right, where a
        causal model needs no mask.
        """
        if self.tree_attention or len(tree.segments) == 1:
            return self.hidden_states(tree.tokens, nodes, self.attention_for(tree.segments))
        length = max(len(segment.path) for segment in tree.segments)
        paths = [[*segment.tokens, *[0] * (length - len(segment.tokens))] for segment in tree.segments]
        tokens = [token for path in paths for token in path]
        segments = [Segment(np.arange(length), length, path) for path in paths]
        place: Indices = np.concatenate([n * length + segment.depths for n, segment in enumerate(tree.segments)])
        states = self._head_inputs(partial(self.forward, tokens, segments, batch_size=len(paths), use_cache=False))
        return states[torch.from_numpy(place[list(nodes)]).to(self.device)]

    def output_head(self, states: Tensor) -> Tensor:
        """Return the float32 logits of hidden states. For many rows, call this from `output_head.in_chunks`."""
        with self.autocast():
            return self.logit_transform(self.module.get_output_embeddings()(states).float())

    def forward(
        self, tokens: Sequence[int], segments: Sequence[Segment], *, batch_size: int = 1, **arguments: Any
    ) -> Any:
        """Run one forward pass over the segments' tokens, including any images among them."""
        ids = torch.tensor(plain_ids(tokens) if self.vision else tokens, device=self.device).view(batch_size, -1)
        with self.autocast():
            if self.vision is None:
                return self.module(input_ids=ids, **arguments)
            positions = torch.from_numpy(self.vision.positions(segments)).to(self.device)
            arguments["position_ids"] = positions.reshape(*positions.shape[:-2], *ids.shape)
            with self.vision.with_images(self.module, tokens):
                return self.module(input_ids=ids, **arguments)

    def _forward_row(self, tokens: Sequence[int], scored: Tensor, tree: TreeAttention | None, **arguments: Any) -> Any:
        if tree is not None:
            tree.scored_rows = scored
            arguments |= {"tree": tree, "position_ids": tree.positions[None]}
        segments = tree.segments if tree else [Segment(np.arange(len(tokens)), len(tokens), tokens)]
        return self.forward(tokens, segments, use_cache=False, **arguments)

    def _head_inputs(self, forward: Callable[[], object]) -> Tensor:
        """Run a forward pass in which the output head gets no rows, and return those that it would have got."""
        states: list[Tensor] = []

        def divert(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            states.append(inputs[0].flatten(0, 1))
            return inputs[0][:, :0]

        with self.module.get_output_embeddings().register_forward_pre_hook(divert):
            forward()
        return states[0]

    def require_close(self, actual: Tensor, expected: Tensor) -> None:
        """Raise ValueError if two ways to compute the model's logits differ by more than rounding."""
        if not (actual - expected).norm() <= (1e-4 if self.dtype == torch.float32 else 0.1) * expected.norm():
            raise ValueError("its logits differ")

    def last_logits(self, tokens: list[int]) -> Tensor:
        return self.logits(tokens, [len(tokens) - 1], self.attention_for(TokenTree.of([tokens]).segments))[0]

    def attention_for(self, segments: Sequence[Segment]) -> TreeAttention | None:
        return self.tree_attention(segments, self.device) if self.tree_attention else None

    def cached_attention(self, segments: Sequence[Segment], store: KeyValueStore) -> TreeAttention:
        """Return the attention for segments whose ancestors' keys and values are in a KV cache."""
        return self._block_attention(segments, self.device, store)

    @property
    def _block_attention(self) -> type[TreeAttention]:
        return CpuTreeAttention if self.cpu_speedups and self.device.type == "cpu" else TreeAttention

    @torch.no_grad()
    def prepare(self) -> None:
        """Set up the output head and the attention. Call this once the model is on its device."""
        head = self.module.get_output_embeddings()
        if self.dtype == torch.bfloat16:
            use_float32_outputs(head)
            for layer in self.module.modules():
                if isinstance(layer, lora.Linear):  # peft would copy its input to float32, and autocast copy it back.
                    layer.cast_input_dtype_enabled = False
        tokens = [token % self.module.config.get_text_config().vocab_size for token in _TEST_TOKENS]
        self.logit_transform = LogitTransform.measure(head, lambda: self.last_logits(tokens))
        self.enable_trees()

    def enable_trees(self) -> None:
        """Switch to the best tree attention that gives the same logits as the model's own."""
        own = self.module.config.get_text_config()._attn_implementation
        try:
            self._check_tree_attention(self._block_attention)
        except Exception as error:
            logger.warning(
                "Tree attention does not support this model (%s), so turns will not share the work on a common prefix.",
                describe(error),
            )
            self._set_attention(own)
            return
        self.tree_attention = self._block_attention
        if self.device.type == "cuda":
            self._try_flex_attention()

    @torch.no_grad()
    def _try_flex_attention(self) -> None:
        """Switch to FlexAttention if its kernels compile and are right, those of the backward pass included."""
        from agent_rl_services.models.flex_attention import FlexAttention, FlexCheck

        check = FlexCheck(TokenTree.of([_TEST_TOKENS]).segments, self.device)
        self.logits(_TEST_TOKENS, [0], check)
        try:
            check.run(with_gradients=bool(self.trained_weights()))
        except Exception as error:
            logger.warning("FlexAttention cannot be used (%s), so attention will be slower.", describe(error))
        else:
            self.tree_attention = FlexAttention

    def _set_attention(self, name: str) -> None:
        """Set the language model's attention implementation. An image encoder keeps its own."""
        self.module.set_attn_implementation({"text_config": name} if self.vision else name)

    @torch.no_grad()
    def _check_tree_attention(self, attention: type[TreeAttention]) -> None:
        config = self.module.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ())
        if other := kinds - {"full_attention", "sliding_attention"}:
            raise ValueError(f"it has layers of type {', '.join(sorted(other))}")
        sequences = [_TEST_TOKENS, [3, 4, 9, 8, 7, 6, 5], [9, 3, 6]]
        # Eager attention has every feature of a model. In bfloat16 it rounds the scores, which are large in Qwen2.5.
        if self.dtype == torch.float32 or getattr(config, "attn_logit_softcapping", None):
            self._set_attention("eager")
        expected = torch.cat([self.logits(sequence, [len(sequence) - 1]) for sequence in sequences])
        self._set_attention(TREE_ATTENTION)
        tree = TokenTree.of(sequences)
        pattern = attention(tree.segments, self.device)
        actual = self.logits(tree.tokens, [path[-1] for path in tree.paths], pattern)
        self.require_close(actual, expected)
        if len(set(pattern.layers_seen)) < len(pattern.layers_seen):  # The KV cache has one entry per layer.
            raise ValueError("a layer attends more than once in a pass")
        # These sequences are too short to reveal a window that the layers do not tell us about.
        has_window = getattr(config, "sliding_window", None) and kinds != {"full_attention"}
        if has_window and not any(pattern.windows_seen):
            raise ValueError("its layers do not pass their sliding window on")


def _checkpoint_if_long(forward: Callable[..., Any], above_tokens: int, /, *args: Any, **kwargs: Any) -> Any:
    hidden_states = args[0] if args else kwargs["hidden_states"]
    if torch.is_grad_enabled() and hidden_states.shape[1] > above_tokens:
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)
    return forward(*args, **kwargs)
