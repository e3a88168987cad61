"""Runs one training step: computes the whole batch's gradient, and updates the weights.

A step has fixed shapes and never synchronises with the host, so it can be captured in a CUDA graph.
A flag on the device skips the update if the gradient is not finite, so the host can read a step's
result after launching the next.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from segtrain.custom.loss import build_loss
from segtrain.device import Device
from segtrain.device.randomness import seeded
from segtrain.model.network import SegmentationNetwork
from segtrain.plan import Plan
from segtrain.step.batches import Batch
from segtrain.step.distributed import Ranks
from segtrain.step.execution import PLAIN, Execution, StepPath
from segtrain.step.optimizer import MIN_LOSS_SCALE, LossScale, Optimizer

VANISHED_NORM = 1e-12


@dataclass(frozen=True)
class StepResult:
    """A step's results as Python numbers, so that no autograd graph outlives the step."""

    loss: float
    lr: float
    gradient_norm: float
    loss_scale: float
    vanished: tuple[str, ...]  # the layers that got no gradient

    @property
    def applied(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.gradient_norm)

    @property
    def is_healthy(self) -> bool:
        """Whether the step was applied, or skipped only because the loss scale was too high."""
        return self.applied or (math.isfinite(self.loss) and self.loss_scale > MIN_LOSS_SCALE)


class Engine:
    """A network with its loss and optimiser. `launch` takes a step."""

    def __init__(
        self,
        plan: Plan,
        network: SegmentationNetwork,
        device: Device,
        execution: Execution,
        ranks: Ranks,
        path: StepPath = PLAIN,
    ) -> None:
        self.plan = plan
        self.network = network
        self.device = device
        self.ranks = ranks
        self.loss = build_loss(plan.loss, len(plan.labelling.classes))
        device.place(self.loss)
        self.loss_scale = LossScale(device.handle, execution.precision == "fp16")
        self._place_weights(path)
        self._step = 0
        self._graph: tuple[Batch, Callable[[], Tensor]] | None = None
        self._buffers = list(network.train().buffers())
        self._lr = torch.zeros((), device=device.handle)
        self._is_halted = torch.zeros((), dtype=torch.bool, device=device.handle)
        self._configure(execution, path)

    def use(self, execution: Execution, path: StepPath) -> None:
        """Switch to another execution and path, keeping the weights and the optimiser's state."""
        self.free_graph()
        if execution.precision != self.execution.precision:
            self.loss_scale = LossScale(self.device.handle, execution.precision == "fp16")
        if path.fused != self.path.fused:
            moments = self.optimizer.state_dict()
            self.network.zero_grad()
            del self.optimizer
            self._place_weights(path)
            self.optimizer.load_state_dict(moments)
        self._configure(execution, path)

    def _configure(self, execution: Execution, path: StepPath) -> None:
        self.execution, self.path = execution, path
        self.network.use_checkpointing(execution.checkpoint_activations)
        self._forward: Callable[[Tensor], Tensor] = self.network
        self._loss_sums: Callable[[Tensor, Tensor, Tensor | None], Tensor] = self.loss.sums
        if path.compiled:
            self._forward = torch.compile(self.network, dynamic=False)
            if not self.plan.loss.own:
                self._loss_sums = torch.compile(self.loss.sums, dynamic=False)

    def _place_weights(self, path: StepPath) -> None:
        self.network.place(self.device, channels_last=path.fused)
        self.network.fuse_norms(path.fused)
        weights = [*self.network.named_parameters(), *self.loss.named_parameters()]
        self.weights = {name: weight for name, weight in weights if weight.requires_grad}
        hidden = self.network.hidden_filters()
        self.optimizer = Optimizer(self.plan.recipe, list(self.weights.values()), hidden)

    def launch(self, batch: Batch, lr: float, step: int = 0) -> Callable[[], StepResult]:
        """Queue a step, and return a function that waits for its result.

        A step that fails with non-finite values changes nothing. Neither do the steps after it,
        until `resume_updates` is called.
        """
        self._lr.fill_(lr)
        self._step = step
        numbers = self._replay(batch) if self.path.captured else self.take_step(batch)
        download = self.device.download_later(numbers)

        def read() -> StepResult:
            loss, norm, scale, *norms = download().tolist()
            vanished = tuple(
                name.removesuffix(".weight")
                for (name, weight), weight_norm in zip(self.weights.items(), norms, strict=True)
                if weight_norm < VANISHED_NORM and weight.ndim > 1
            )
            return StepResult(loss, lr, norm, scale, vanished)

        return read

    def resume_updates(self) -> None:
        """Let steps update the weights again, after a failed step has halted them."""
        self._is_halted.fill_(False)

    def step(self, batch: Batch, lr: float) -> StepResult:
        """Run one step and wait for its result."""
        self.resume_updates()
        return self.launch(batch, lr)()

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        """Within this context, steps compute and keep their gradient, but update nothing."""
        was_halted = self._is_halted.clone()
        self._is_halted.fill_(True)
        try:
            yield
        finally:
            self._is_halted.copy_(was_halted)

    def free_graph(self) -> None:
        """Free the memory that a captured or failed step holds. The next step is captured again."""
        self._graph = None
        self.device.release_memory()

    def _replay(self, batch: Batch) -> Tensor:
        if self._graph is None:
            static_batch = batch.clone()
            # Always warm up, since running out of memory here is safer than in the capture.
            with self.dry_run():
                self.device.warm_up(lambda: self.take_step(static_batch))
            self._graph = static_batch, self.device.capture(lambda: self.take_step(static_batch))
        static_batch, replay = self._graph
        static_batch.copy_(batch)
        return replay()

    def take_step(self, batch: Batch) -> Tensor:
        """Return a step's loss, gradient norm, loss scale and each weight's gradient norm."""
        with self.restoring_batch_norm() as keep_statistics_if:
            numbers, is_applied = self.update(self.compute_gradients(batch))
            keep_statistics_if(is_applied)
        return numbers

    def update(self, loss: Tensor) -> tuple[Tensor, Tensor]:
        """Update the weights if all is finite. Return `take_step`'s result and a success flag."""
        scale = self.loss_scale.value
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        norms = torch.stack(torch._foreach_norm(gradients)) / scale
        norm = torch.linalg.vector_norm(norms)
        numbers = torch.cat([torch.stack([loss, norm, scale]), norms])

        # Updates are halted in a dry run, and from a failed step until `resume_updates`.
        is_live = loss.isfinite() & ~self._is_halted
        is_applied = is_live & norm.isfinite()
        has_overflowed = is_live & ~is_applied & (scale > MIN_LOSS_SCALE)
        clipping = (self.plan.recipe.clip_norm / (norm + 1e-6)).clamp(max=1)
        self.optimizer.step(self._lr, clipping / scale, is_applied)
        self.loss_scale.update(is_applied, has_overflowed)
        self._is_halted.copy_(~(is_applied | has_overflowed))
        return numbers, is_applied

    def compute_gradients(self, batch: Batch) -> Tensor:
        """Store the whole batch's gradient, times the loss scale, in `grad`. Return the loss.

        The loss is a function of sums over samples. Its derivative is first computed at the whole
        batch's sums, and then backpropagated through each micro-batch. So splitting a batch leaves
        even batch Dice's gradient unchanged.
        """
        self.optimizer.gradient.zero_()
        first, *rest = batch.split(self.execution.micro_batch)

        def forward_pass() -> tuple[Tensor, Tensor]:
            with torch.no_grad(), self.restoring_batch_norm() if rest else nullcontext():
                previews = [self._preview_sums(part, n) for n, part in enumerate(rest, 1)]
            sums = self._sums(first, 0)
            return sums, sum(previews, sums.detach())

        def backward_pass() -> Tensor:
            actual = self._backward(first_sums, derivative)
            for number, part in enumerate(rest, 1):
                actual = actual + self._backward(self._sums(part, number), derivative)
            return actual

        first_sums, expected = self.ranks.together(forward_pass)
        totals = self.ranks.sum(expected.clone()).requires_grad_()
        (derivative,) = torch.autograd.grad(self.loss(totals) * self.loss_scale.value, totals)
        loss: Tensor = self.loss(self.ranks.sum(self.ranks.together(backward_pass)))
        self.ranks.sum(self.optimizer.gradient)
        if loss.requires_grad:  # The loss has learned weights.
            (loss * self.loss_scale.value).backward()
        return loss.detach()

    def gradient(self) -> dict[str, Tensor]:
        """Return the last step's unscaled gradient on the host, by weight name."""
        scale = float(self.loss_scale.value)
        return {n: w.grad.cpu() / scale for n, w in self.weights.items() if w.grad is not None}

    @contextmanager
    def restoring_batch_norm(self) -> Iterator[Callable[[Tensor], None]]:
        """Restore BatchNorm's statistics on exit, unless the yielded function is given True."""
        saved = [(buffer, buffer.clone()) for buffer in self._buffers]

        def keep_if(condition: Tensor) -> None:
            saved[:] = [(buffer, buffer.where(condition, before)) for buffer, before in saved]

        try:
            yield keep_if
        finally:
            for buffer, value in saved:
                buffer.copy_(value)

    def state_dict(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            "loss": self.loss.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.loss_scale.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self.loss.load_state_dict(state["loss"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.loss_scale.load_state_dict(state["scaler"])

    def seeded_dropout(self, step: int, part: int) -> AbstractContextManager[None]:
        """Seed dropout, so that this micro-batch of this step always gets the same draws."""
        if not self.plan.is_random:
            return nullcontext()
        return seeded(self.device.handle, self.plan.seed, step, self.ranks.rank, part)

    def _sums(self, part: Batch, number: int) -> Tensor:
        with self._offloading(), self.seeded_dropout(self._step, number):
            with self.device.autocast(self.execution.precision):
                logits = self._forward(part.images)
            return self._loss_sums(logits, part.labels, part.known)

    def _preview_sums(self, part: Batch, number: int) -> Tensor:
        """Return the sums for the loss's derivative. Only batch Dice needs a forward pass."""
        if self.plan.loss.batch_dice:
            return self._sums(part, number)
        return self.loss.label_sums(part.labels, part.known)

    def _backward(self, sums: Tensor, derivative: Tensor) -> Tensor:
        # Checkpointing runs each stage again, and BatchNorm would count its batch twice.
        with (
            self.restoring_batch_norm() if self.execution.checkpoint_activations else nullcontext()
        ):
            sums.backward(derivative)
        return sums.detach()

    def _offloading(self) -> AbstractContextManager[None]:
        if not self.execution.offload_activations:
            return nullcontext()
        host = self.device.host
        return torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: tensor.detach().to(host if tensor.ndim > 1 else tensor.device),
            lambda tensor: tensor.to(self.device.handle),
        )
