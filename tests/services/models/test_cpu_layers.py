import pytest
import torch

from agent_rl_services.models.cpu import decoder_layer
from agent_rl_services.models.loader import load_policy_model
from agent_rl_services.models.tree import TokenTree
from agent_rl_services.settings.core import ModelSettings
from tests.support import tiny


def gradients(module, loss):
    return torch.autograd.grad(loss, [weight for weight in module.parameters() if weight.requires_grad])


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        *((name, {}) for name in ("llama", "mistral", "qwen2", "qwen3", "gemma2")),
        ("llama", {"lora_targets": ["gate_proj"]}),
        ("llama", {"lora_targets": ["down_proj"]}),
        ("llama", {"lora_rank": 0}),
    ],
)
def test_a_tree_cut_into_many_pieces_has_the_gradients_of_the_stock_model(
    tiny_model, architecture, settings, monkeypatch
):
    monkeypatch.setattr(decoder_layer, "_MLP_ROWS", 200)
    policy_model = tiny.perturb(load_policy_model(ModelSettings(name=tiny_model(architecture), **settings)))
    with torch.no_grad():
        for name, weight in policy_model.module.named_parameters():
            if "norm" in name:  # They start as ones.
                weight += 0.3 * torch.randn_like(weight)
    policy_model.speed_up()
    stock = tiny.stock_copy(policy_model, tiny_model(architecture))
    trunk, *limbs = (torch.randint(3, 300, (size,)).tolist() for size in (130, 250, 120, 2))
    sequences = [trunk + limb for limb in limbs]
    tree = TokenTree.of(sequences)

    logits = policy_model.logits(tree.tokens, range(len(tree.tokens)), policy_model.attention_for(tree.segments))
    ours = sum(logits[path].sin().mean() for path in tree.paths)
    theirs = sum(stock(torch.tensor([sequence])).logits.sin().mean() for sequence in sequences)

    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(gradients(policy_model.module, ours), gradients(stock, theirs), atol=1e-6, rtol=1e-3)


def test_far_less_is_kept_for_the_backward_pass(tiny_model):
    policy_model = load_policy_model(ModelSettings(name=tiny_model(), lora_rank=1))
    tree = TokenTree.of([list(range(3, 300))])

    def bytes_kept():
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            policy_model.logits(tree.tokens, [0], policy_model.attention_for(tree.segments))
        return sum(storage.nbytes() for storage in storages.values())

    before = bytes_kept()
    policy_model.speed_up()
    assert bytes_kept() < 0.8 * before


def test_a_layer_that_computes_something_else_under_a_known_name_is_left_alone(tiny_model, monkeypatch, caplog):
    policy_model = load_policy_model(ModelSettings(name=tiny_model()))
    kind = type(policy_model.module.get_decoder().layers[0].mlp)
    monkeypatch.setattr(kind, "forward", lambda self, states, stock=kind.forward: 2 * stock(self, states))
    expected = policy_model.last_logits([7, 8, 9])
    policy_model.speed_up()
    torch.testing.assert_close(policy_model.last_logits([7, 8, 9]), expected)
    assert "faster decoder layers do not support" in caplog.text


@pytest.mark.parametrize(("positions", "is_fused"), [([5], True), ([3, 4, 5], False)])
def test_the_fused_layers_are_kept_if_only_one_position_differs(tiny_model, monkeypatch, positions, is_fused):
    policy_model = load_policy_model(ModelSettings(name=tiny_model()))
    kind = type(policy_model.module.get_decoder().layers[0].mlp)
    scale = torch.ones(6, 1)
    scale[positions] = 2
    monkeypatch.setattr(kind, "forward", lambda self, states, stock=kind.forward: scale * stock(self, states))
    policy_model.speed_up()
    assert policy_model.has_fused_layers == is_fused
