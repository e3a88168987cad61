import pytest
import torch

from segtrain.step.optimizer import Optimizer
from tests.training.builders import tiny_plan


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def optimizer_for(kind, weights, hidden, decay):
    recipe = tiny_plan(optimizer=kind).recipe.replace(weight_decay=decay)
    return Optimizer(recipe, weights, hidden)


def step(optimizer, lr, factor=1.0):
    optimizer.step(torch.tensor(lr), torch.tensor(factor), torch.tensor(True))


def orthogonalised(*gradients):
    """The direction in which Muon's first step moves each weight."""
    weights = [torch.zeros_like(gradient) for gradient in gradients]
    optimizer = optimizer_for("muon", [*weights, torch.zeros(1)], weights, 0.0)
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad.copy_(gradient)
    step(optimizer, 1.0)
    return [-weight / (0.2 * max(weight.shape) ** 0.5) for weight in weights]


@pytest.mark.parametrize("shape", [(8, 216), (64, 64), (40, 9)])
def test_the_iteration_acts_on_the_singular_values_alone(shape):
    matrix = randn(*shape)
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(
        orthogonalised(matrix)[0], (left * values @ right).float(), atol=2e-3, rtol=0
    )


def test_a_gradient_of_low_rank_or_of_nothing_gives_a_bounded_update():
    low_rank, nothing = orthogonalised(randn(64, 1) @ randn(1, 1728), torch.zeros(64, 90))
    assert torch.linalg.matrix_norm(low_rank, 2) < 1.3
    assert not nothing.any()


def test_filters_taken_together_move_as_each_does_alone():
    shapes = [(8, 216), (16, 8), (16, 432), (8, 72)]
    gradients = [10.0**-n * randn(*shape, seed=n) for n, shape in enumerate(shapes)]
    for gradient, together in zip(gradients, orthogonalised(*gradients), strict=True):
        torch.testing.assert_close(together, orthogonalised(gradient)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
def test_filters_move_as_under_torchs_muon_and_the_rest_as_under_adamw(layout):
    start = randn(8, 4, 3, 3, 3)
    filters, matrix = start.clone(memory_format=layout), start.flatten(1).clone()
    ours_bias, their_bias = torch.zeros(8), torch.zeros(8)
    ours = optimizer_for("muon", [filters, ours_bias], [filters], 0.1)
    theirs = [
        torch.optim.Muon([matrix], 0.01, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([their_bias], 0.01, (0.9, 0.99), weight_decay=0),
    ]
    for seed in range(4):
        gradient = randn(*start.shape, seed=seed + 1)
        matrix.grad, their_bias.grad = gradient.flatten(1), randn(8, seed=seed)
        filters.grad.copy_(gradient)
        ours_bias.grad.copy_(their_bias.grad)
        step(ours, 0.01)
        for optimizer in theirs:
            optimizer.step()
    # Torch's iterates in bf16.
    assert (filters.flatten(1) - matrix).norm() < 0.03 * (matrix - start.flatten(1)).norm()
    torch.testing.assert_close(ours_bias, their_bias)


TORCHS = {
    "adamw": lambda groups: torch.optim.AdamW(groups, 0.01, (0.9, 0.99), weight_decay=0.1),
    "adam": lambda groups: torch.optim.Adam(groups, 0.01, (0.9, 0.99), weight_decay=0.1),
    "sgd": lambda groups: torch.optim.SGD(groups, 0.01, 0.9, nesterov=True, weight_decay=0.1),
}


@pytest.mark.parametrize("kind", TORCHS)
def test_the_others_are_torchs_and_go_on_from_its_state_in_another_layout(kind):
    weights = [randn(4, 3, 3, 3), randn(2, 4, 1, 1), randn(4)]
    theirs = TORCHS[kind]([{"params": weights[:2]}, {"params": weights[2:], "weight_decay": 0}])
    for seed in range(6):
        if seed == 2:
            own = [
                weights[0].clone(memory_format=torch.channels_last),
                *map(torch.clone, weights[1:]),
            ]
            ours = optimizer_for(kind, own, own[:1], 0.1)
            ours.load_state_dict(theirs.state_dict()["state"])
        for weight in weights:
            weight.grad = randn(*weight.shape, seed=seed + 1)
        if seed >= 2:
            for weight, same in zip(weights, own, strict=True):
                same.grad.copy_(4 * weight.grad)
            step(ours, 0.01, factor=0.25)
        theirs.step()
    torch.testing.assert_close(own, weights)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict()["state"], check_stride=False)
