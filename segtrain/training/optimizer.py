"""The optimisers. Muon is written here because torch's takes only matrices and iterates in bf16."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from segtrain.model.unet import UNet
from segtrain.plan import Recipe

MOMENTUM = 0.9
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ADAM_BETAS = (0.9, 0.99)


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum for the groups marked `orthogonal`, and AdamW for the rest.

    It is one optimiser so that GradScaler skips a step for every parameter or for none.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if group.get("orthogonal") and group["params"]:
                self._update(group["params"], group["lr"], group["weight_decay"])
        super().step()

    def _update(self, weights: list[Tensor], lr: float, decay: float) -> None:
        """Filters are taken together, because a GPU waits on the host for each small kernel."""
        nesterov = []
        for weight in weights:
            if not self.state[weight]:
                self.state[weight].update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
            assert weight.grad is not None
            nesterov.append(weight.grad)
            weight.grad = None  # AdamW passes over it now.
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, nesterov, 1 - MOMENTUM)
        torch._foreach_lerp_(nesterov, momenta, MOMENTUM)
        torch._foreach_div_(nesterov, torch._foreach_add(torch._foreach_norm(nesterov), 1e-12))

        by_rows = defaultdict(list)
        for weight, direction in zip(weights, nesterov, strict=True):
            matrix = _as_matrix(weight, weight)
            by_rows[len(matrix)].append((matrix, _as_matrix(direction, weight)))
        for pairs in by_rows.values():
            factors = orthogonalisers([direction for _, direction in pairs])
            for factor, (matrix, direction) in zip(factors, pairs, strict=True):
                # This size matches AdamW's updates, so that one learning rate serves both.
                size = 0.2 * matrix.shape[1] ** 0.5
                matrix.addmm_(factor, direction, beta=1 - lr * decay, alpha=-lr * size)


def _as_matrix(filters: Tensor, like: Tensor) -> Tensor:
    """A view with no more rows than columns, whose columns are in the order of `like`'s memory."""
    matrix = (filters if like.is_contiguous() else filters.movedim(1, -1)).view(len(filters), -1)
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


def orthogonalisers(matrices: Sequence[Tensor]) -> Tensor:
    """For each matrix of norm 1 or less, the factor that brings its singular values near 1.

    A filter has far more columns than rows, so Newton-Schulz runs on the small Gram matrices.
    """
    a, b, c = NEWTON_SCHULZ
    gram = torch.stack([matrix @ matrix.T for matrix in matrices])
    product = identity = torch.eye(gram.shape[1], device=gram.device)
    constant = a * identity
    for _ in range(NEWTON_SCHULZ_STEPS):
        factor = constant.add(gram, alpha=b).baddbmm_(gram, gram, alpha=c)
        product = factor @ product
        gram = factor @ gram @ factor
    return product


ADAMS: dict[str, type[torch.optim.Adam]] = {
    "muon": Muon,
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
}


def build_optimizer(
    recipe: Recipe, network: UNet, loss: nn.Module, fused: bool
) -> torch.optim.Optimizer:
    hidden = network.hidden_filters()
    others = [p for p in network.parameters() if not any(p is weight for weight in hidden)]
    groups: list[dict[str, Any]] = [
        {"params": hidden, "orthogonal": True},
        {"params": [p for p in others if p.ndim > 1]},
        {"params": [*(p for p in others if p.ndim <= 1), *loss.parameters()], "weight_decay": 0.0},
    ]
    lr, decay = recipe.lr, recipe.weight_decay
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, lr, MOMENTUM, nesterov=True, weight_decay=decay)
    return ADAMS[recipe.optimizer](groups, lr, ADAM_BETAS, weight_decay=decay, fused=fused)


def load_optimizer_state(optimizer: torch.optim.Optimizer, state: dict[int, Any]) -> None:
    """Load moments that any device saved, and keep this device's own settings."""
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    for weight, moments in optimizer.state.items():
        for name, moment in moments.items():
            # Fused kernels walk memory, so a moment must be laid out as its weight is.
            if name != "step":
                moments[name] = torch.empty_like(weight).copy_(moment)
