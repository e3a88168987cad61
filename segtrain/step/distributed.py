"""Coordinates the processes (ranks) that train one model together.

Ranks synchronise only between the phases of a step, where they first check that every rank
succeeded. So if one runs out of memory, all retry and none hangs.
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
# The other ranks wait while rank 0 reads or validates a whole data set. A dead rank is noticed at
# once anyway, because its connection closes.
HOST_TIMEOUT = timedelta(hours=24)
# An all-reduce directly follows a synchronisation, and NCCL does not always notice a dead rank.
ALL_REDUCE_TIMEOUT = timedelta(minutes=15)


class RetryableError(RuntimeError):
    """A failure after which the work can be retried, on a simpler path or in less memory."""

    def __init__(self, kind: Literal["path", "memory"], cause: str) -> None:
        super().__init__(cause)
        self.kind = kind


def retry_kind(error: BaseException) -> Literal["path", "memory"] | None:
    """Return what a retry must change, the path or the memory use, or None if it cannot help."""
    if isinstance(error, RetryableError):
        return error.kind
    if isinstance(error, (TorchDynamoException, FastPathError)):
        return "path"
    return "memory" if is_out_of_memory(error) else None


class Ranks:
    """The collective operations of training. This base class is for a single process."""

    rank = 0
    count = 1

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is rank 0, which keeps the time and writes the files."""
        return self.rank == 0

    def require_retryable(self, error: BaseException) -> None:
        """Raise unless every rank has seen this error, since a retry by one would hang them all."""
        if self.count > 1 and not isinstance(error, RetryableError):
            raise SegtrainError(
                f"rank {self.rank} failed where no retry is possible: {first_line(error)} Lower "
                "engine.memory, and run the same command to resume."
            )

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in order of rank."""
        return [value]

    def sum(self, tensor: Tensor) -> Tensor:
        """Add the other ranks' tensors to this one, in place."""
        return tensor

    def together(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank. If it fails retryably on any, all raise `RetryableError`."""
        return work()

    def from_rank_zero(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 only. Every rank gets its result or its error."""
        return work()


class _ProcessGroup(Ranks):
    def __init__(self) -> None:
        self.rank, self.count = distributed.get_rank(), distributed.get_world_size()
        # Objects are exchanged through the host, which works even when a GPU is out of memory.
        self._host_group = distributed.new_group(backend="gloo", timeout=HOST_TIMEOUT)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.count
        with _reporting_lost_rank():
            distributed.all_gather_object(values, value, group=self._host_group)
        return values

    def sum(self, tensor: Tensor) -> Tensor:
        with _reporting_lost_rank():
            distributed.all_reduce(tensor)
        return tensor

    def together(self, work: Callable[[], T]) -> T:
        failure = None
        try:
            result = work()
        except (RuntimeError, MemoryError) as error:
            kind = retry_kind(error)
            if kind is None:
                raise
            failure = kind, first_line(error)
        failures = list(filter(None, self.gather(failure)))
        if failures:
            raise RetryableError(*failures[0])
        return result

    def from_rank_zero(self, work: Callable[[], T]) -> T:
        outcome: Any = None
        if self.is_rank_zero:
            try:
                outcome = work()
            except SegtrainError as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, SegtrainError):
            raise outcome
        return outcome  # type: ignore[no-any-return]


@contextmanager
def _reporting_lost_rank() -> Iterator[None]:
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
    """Join the process group that torchrun started, or run as a single process."""
    if _launched_rank() is None:
        yield Ranks()
        return
    distributed.init_process_group(device.distributed_backend, timeout=ALL_REDUCE_TIMEOUT)
    try:
        yield _ProcessGroup()
    finally:
        distributed.destroy_process_group()


def is_rank_zero() -> bool:
    """Whether this process is rank 0. It can be called before `join_ranks`."""
    return _launched_rank() in (None, 0)


def _launched_rank() -> int | None:
    """Return RANK, or None for a single process. Some clusters set WORLD_SIZE for every job."""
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
