"""The processes that train one model together. Alone, every method here does nothing.

Ranks work through a step on their own and meet only between its phases, where they first agree
that all came through. So one that runs out of memory makes all retry, and hangs none.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal, TypeVar

from torch import Tensor, distributed
from torch._dynamo.exc import TorchDynamoException

from segtrain.device import Device, FastPathError, first_line, is_out_of_memory
from segtrain.errors import InputError, SegtrainError

T = TypeVar("T")
# The others wait while the leader reads or validates a whole data set. A dead rank is noticed at
# once, by its closed connection.
LONGEST_WAIT = timedelta(hours=24)
# Tensors are summed only just after all have met, and NCCL does not always notice a dead rank.
LONGEST_SUM = timedelta(minutes=15)


class RetryableError(RuntimeError):
    """A failure that the work can be redone after, by a simpler path or in less memory."""

    def __init__(self, kind: Literal["path", "memory"], cause: str) -> None:
        super().__init__(cause)
        self.kind = kind


def retry_kind(error: BaseException) -> Literal["path", "memory"] | None:
    if isinstance(error, RetryableError):
        return error.kind
    if isinstance(error, (TorchDynamoException, FastPathError)):
        return "path"
    return "memory" if is_out_of_memory(error) else None


class Ranks:
    """One process on its own."""

    rank = 0
    count = 1

    @property
    def leads(self) -> bool:
        """The leader owns the clock and the files."""
        return self.rank == 0

    def require_all_know(self, error: BaseException) -> None:
        """After a failure outside `together`, the others have gone on: a retry would hang all."""
        if self.count > 1 and not isinstance(error, RetryableError):
            raise SegtrainError(
                f"rank {self.rank} failed where no retry is possible: {first_line(error)} Lower "
                "engine.memory, and run the same command to resume."
            )

    def gather(self, value: T) -> list[T]:
        return [value]

    def sum(self, tensor: Tensor) -> Tensor:
        """Add the other ranks' tensors to this one, in place."""
        return tensor

    def together(self, work: Callable[[], T]) -> T:
        """Do `work` on every rank. If it meets a `RetryableError` on any, all raise that."""
        return work()

    def from_rank_zero(self, work: Callable[[], T]) -> T:
        """Do `work` on the leader alone. All get its result, or its error."""
        return work()


class _Group(Ranks):
    def __init__(self) -> None:
        self.rank, self.count = distributed.get_rank(), distributed.get_world_size()
        # Agreements go through the host, so they work when a GPU has no memory left.
        self._host_group = distributed.new_group(backend="gloo", timeout=LONGEST_WAIT)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.count
        with _noticing_a_lost_rank():
            distributed.all_gather_object(values, value, group=self._host_group)
        return values

    def sum(self, tensor: Tensor) -> Tensor:
        with _noticing_a_lost_rank():
            distributed.all_reduce(tensor)
        return tensor

    def together(self, work: Callable[[], T]) -> T:
        own = None
        try:
            result = work()
        except (RuntimeError, MemoryError) as error:
            if (kind := retry_kind(error)) is None:
                raise
            own = kind, first_line(error)
        if failures := [failure for failure in self.gather(own) if failure]:
            raise RetryableError(*failures[0])
        return result

    def from_rank_zero(self, work: Callable[[], T]) -> T:
        outcome: Any = None
        if self.leads:
            try:
                outcome = work()
            except SegtrainError as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, SegtrainError):
            raise outcome
        return outcome  # type: ignore[no-any-return]


@contextmanager
def _noticing_a_lost_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise SegtrainError(
            "another rank stopped or cannot be reached. See its log. The same command resumes "
            f"from the last checkpoint. The cause: {first_line(error)}"
        ) from error


@contextmanager
def join_ranks(device: Device) -> Iterator[Ranks]:
    """The ranks that torchrun started, or this process alone."""
    if _launched_rank() is None:
        yield Ranks()
        return
    distributed.init_process_group(device.distributed_backend, timeout=LONGEST_SUM)
    try:
        yield _Group()
    finally:
        distributed.destroy_process_group()


def is_rank_zero() -> bool:
    """Whether this process will lead, which is known before the ranks have met."""
    return _launched_rank() in (None, 0)


def _launched_rank() -> int | None:
    """This process's rank, or None if it is alone. Some clusters set WORLD_SIZE for every job."""
    size, rank = (os.environ.get(name, "").strip() for name in ("WORLD_SIZE", "RANK"))
    if not rank or size in ("", "0", "1"):
        return None
    remedy = "Start the ranks with torchrun, or unset RANK to train as one process."
    if not (size.isdecimal() and rank.isdecimal() and int(rank) < int(size)):
        raise InputError(
            f"WORLD_SIZE is {size}, and RANK is {rank}, which is none of them. {remedy}"
        )
    unset = [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
    if unset:
        raise InputError(f"WORLD_SIZE and RANK are set, but not {' or '.join(unset)}. {remedy}")
    return int(rank)
