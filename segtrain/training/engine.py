"""One training step: the whole batch's gradient, by whatever execution, and the update."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from segtrain.device import Device, is_out_of_memory
from segtrain.errors import SegtrainError
from segtrain.model.losses import Loss
from segtrain.model.unet import UNet
from segtrain.plan import Plan
from segtrain.training.augment import Augmenter
from segtrain.training.execution import Execution
from segtrain.training.optimizer import build_optimizer, load_optimizer_state
from segtrain.training.ranks import Ranks
from segtrain.training.sampling import Batch

# GradScaler has no floor of its own: at a scale of 0, the next good step writes NaN weights.
LOSS_SCALE_FLOOR = 1.0
VANISHED_NORM = 1e-12


@dataclass(frozen=True)
class StepResult:
    """Plain numbers: no tensor, and so no graph, outlives its step."""

    loss: float
    lr: float
    gradient_norm: float
    loss_scale: float
    vanished: tuple[str, ...]  # the layers that got no gradient

    @property
    def applied(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.gradient_norm)

    @property
    def is_sound(self) -> bool:
        """Applied, or only skipped while the loss scale finds its level."""
        return self.applied or (math.isfinite(self.loss) and self.loss_scale > LOSS_SCALE_FLOOR)


class Engine:
    def __init__(
        self, plan: Plan, network: UNet, device: Device, execution: Execution, ranks: Ranks
    ) -> None:
        self.plan, self.network, self.device, self.ranks = plan, network, device, ranks
        self.loss = Loss(plan.loss, len(plan.labelling.classes))
        device.place(self.loss)
        device.place(network.train())
        self.forward: Callable[[Tensor], Tensor] = network
        self.optimizer = build_optimizer(plan.recipe, network, self.loss, device.fuses_optimizers)
        self.augment = Augmenter(plan, device)
        self.host = torch.device("cpu")
        self.execution = execution
        self.scaler = self._new_scaler()
        self._named = [*network.named_parameters(), *self.loss.named_parameters()]
        self._buffers = list(network.buffers())
        self._sum_gradients = ranks.gradient_summer(network.parameters())

    def use(self, execution: Execution) -> None:
        before, self.execution = self.execution, execution
        if execution.precision != before.precision:
            self.scaler = self._new_scaler()

    def step(self, batch: Batch, lr: float) -> StepResult:
        """Update the weights, unless anything is not finite. Then nothing at all changes."""
        with self.restoring_statistics() as keep_statistics:
            loss = self.compute_gradients(batch)
            with _beyond_retry():
                result = self._clip_and_read(loss, lr)
                if result.applied:
                    for group in self.optimizer.param_groups:
                        group["lr"] = lr
                    self.optimizer.step()
                    keep_statistics()
        self.optimizer.zero_grad()
        self.scaler.update(None if result.is_sound else result.loss_scale)
        return result

    def compute_gradients(self, batch: Batch) -> Tensor:
        """Leave the whole batch's gradient, times the loss scale, in `grad`, and return the loss.

        The loss is a function of sums over samples. Its slope at their totals is found first,
        and then sent back through each part of the batch.
        """
        self.optimizer.zero_grad()
        first, *rest = batch.split(self.execution.micro_batch)

        def look_ahead() -> tuple[Tensor, Tensor]:
            with torch.no_grad(), self.restoring_statistics():
                previews = [self._preview(part) for part in rest]
            sums = self._sums(first)
            return sums, sum(previews, sums.detach())

        def send_back() -> Tensor:
            seen = self._backward(first_sums, slope)
            return sum((self._backward(self._sums(part), slope) for part in rest), seen)

        first_sums, expected = self.ranks.together(look_ahead)
        totals = self.ranks.sum(expected).requires_grad_()
        (slope,) = torch.autograd.grad(self.scaler.scale(self.loss(totals)), totals)
        loss: Tensor = self.loss(self.ranks.sum(self.ranks.together(send_back)))
        self._sum_gradients()
        if loss.requires_grad:  # The loss's own weights are learned.
            self.scaler.scale(loss).backward()
        return loss.detach()

    @contextmanager
    def restoring_statistics(self) -> Iterator[Callable[[], None]]:
        """Put BatchNorm's statistics back at the end, unless the yielded function was called."""
        saved = [(buffer, buffer.clone()) for buffer in self._buffers]
        try:
            yield saved.clear
        finally:
            for buffer, before in saved:
                buffer.copy_(before)

    def state_dict(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            "loss": self.loss.state_dict(),
            "optimizer": self.optimizer.state_dict()["state"],
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self.loss.load_state_dict(state["loss"])
        load_optimizer_state(self.optimizer, state["optimizer"])
        self.scaler = self._new_scaler()
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def _new_scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.kind, enabled=self.execution.precision == "fp16")

    def _sums(self, part: Batch) -> Tensor:
        images, labels = self.augment(part.images, part.labels, part.draws)
        self.network.checkpoint_activations = self.execution.checkpoint_activations
        with self._offloading():
            with self.device.autocast(self.execution.precision):
                logits = self.forward(images)
            return self.loss.sums(logits, labels)

    def _preview(self, part: Batch) -> Tensor:
        if self.plan.loss.batch_dice:
            return self._sums(part)
        return self.loss.label_sums(self.augment.labels(part.labels, part.draws))

    def _backward(self, sums: Tensor, slope: Tensor) -> Tensor:
        # Checkpointing runs each stage again, and BatchNorm would count its batch twice.
        with (
            self.restoring_statistics() if self.execution.checkpoint_activations else nullcontext()
        ):
            sums.backward(slope)
        return sums.detach()

    def _offloading(self) -> AbstractContextManager[None]:
        if not self.execution.offload_activations:
            return nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: tensor.detach().to(self.host if tensor.ndim > 1 else tensor.device),
            lambda tensor: tensor.to(self.device.handle),
        )

    def _clip_and_read(self, loss: Tensor, lr: float) -> StepResult:
        self.scaler.unscale_(self.optimizer)
        gradients = [weight.grad for _, weight in self._named if weight.grad is not None]
        norms = torch.stack(torch._foreach_norm(gradients))
        norm = torch.linalg.vector_norm(norms)
        torch._foreach_mul_(gradients, (self.plan.recipe.clip_norm / (norm + 1e-6)).clamp(max=1))
        scale = self.scaler.scale(torch.ones_like(loss))
        # The step's one wait for the device.
        numbers = torch.cat([torch.stack([loss, norm, scale]), norms]).tolist()
        vanished = tuple(
            name.removesuffix(".weight")
            for (name, weight), layer_norm in zip(self._named, numbers[3:], strict=True)
            if weight.ndim > 1 and layer_norm < VANISHED_NORM
        )
        return StepResult(numbers[0], lr, numbers[1], numbers[2], vanished)


@contextmanager
def _beyond_retry() -> Iterator[None]:
    """An update that stops halfway cannot be redone, and no execution would make it smaller."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise SegtrainError(
            "the device ran out of memory while updating the weights. The last checkpoint is "
            "intact. Free the device and run the same command, or make model.features smaller."
        ) from error
