"""The optimisers. Muon is written here because torch's takes only matrices and iterates in bf16."""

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
            for weight in group["params"] if group.get("orthogonal") else ():
                self._update(weight, group)
                weight.grad = None  # AdamW passes over it now.
        super().step()

    def _update(self, weight: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        assert weight.grad is not None
        momentum = state["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
        nesterov = weight.grad.lerp_(momentum, MOMENTUM)
        # The columns' order is immaterial, so take the one that needs no copy.
        channels_last = nesterov.movedim(1, -1).is_contiguous()
        filters = nesterov.movedim(1, -1) if channels_last else nesterov
        matrix = filters.flatten(1)
        update = orthogonalised(matrix).reshape(filters.shape)
        # This size matches AdamW's updates, so that one learning rate serves both.
        size = 0.2 * max(matrix.shape) ** 0.5
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(update.movedim(-1, 1) if channels_last else update, alpha=group["lr"] * size)


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with its singular values brought near 1, by Newton-Schulz iteration.

    A filter has far more columns than rows, so the iteration runs on the small Gram matrix.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    a, b, c = NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-12)
    gram = matrix @ matrix.T
    product = identity = torch.eye(len(gram), device=gram.device)
    for _ in range(NEWTON_SCHULZ_STEPS):
        factor = torch.addmm(a * identity + b * gram, gram, gram, alpha=c)
        product = factor @ product
        gram = factor @ gram @ factor
    return product @ matrix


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
