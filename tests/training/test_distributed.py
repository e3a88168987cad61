"""Several processes, joined by gloo on loopback."""

import os
import signal
import socket
import subprocess
import sys
import warnings
from contextlib import ExitStack

import pytest
import torch

from segtrain.config import EngineConfig
from segtrain.errors import SegtrainError
from segtrain.runs.folder import Run
from segtrain.step.distributed import join_ranks
from segtrain.step.execution import allowed_executions
from segtrain.training.checkpoint import read_checkpoint
from segtrain.training.recovery import Recovery
from tests.training.builders import (
    CPU,
    Events,
    GivenBatches,
    config_of,
    engine_for,
    exit_status,
    random_batch,
    relative_error,
    saved_weights,
    start_process,
    tiny_plan,
    train_only,
    weights_of,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
PLANS = [
    tiny_plan(learned=True, optimizer="sgd", batch_size=5),
    tiny_plan(batch_dice=False, optimizer="muon", slices=3),
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def as_rank(rank, port, function, *args):
    os.environ.update(LOOPBACK, MASTER_PORT=str(port), RANK=str(rank), WORLD_SIZE="2")
    warnings.simplefilter("error", UserWarning)
    try:
        function(*args)
    except SegtrainError as error:
        (args[0] / f"error_{rank}").write_text(str(error))
        sys.exit(error.exit_status)


def on_two_ranks(function, folder, *args):
    port = free_port()
    processes = [start_process(as_rank, rank, port, function, folder, *args) for rank in range(2)]
    return [exit_status(process) for process in processes]


def run_out(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")


def update_of(plan, ranks=None, trouble=lambda engine: None):
    """What two steps add to the weights, and what the recovery made of them."""
    rank, count = (ranks.rank, ranks.count) if ranks else (0, 1)
    first, *lower = allowed_executions(plan, EngineConfig(), "fp32", False, count)
    engine, events = engine_for(plan, ranks=ranks, **first.model_dump()), Events()
    shares = GivenBatches(lambda step: random_batch(plan, step)[rank::count])
    start, recovery = weights_of(engine), Recovery(engine, shares, lower, events)
    if rank == count - 1:
        trouble(engine)
    for step in range(2):
        recovery.step(step, 0.1)
    return weights_of(engine) - start, events.warnings


def once_in_the_backward_pass(engine):
    def fail(_):
        hook.remove()
        run_out()

    hook = next(engine.network.parameters()).register_hook(fail)


def once_in_the_forward_pass(engine):
    def fail(*_):
        hook.remove()
        run_out()

    hook = engine.network.register_forward_hook(fail)


def a_nan_in_the_first_step(engine):
    def spoil(_module, _inputs, output):
        calls.append(None)
        return output * torch.nan if len(calls) <= 2 else output  # The step, and its replay.

    calls = []
    engine.network.head.conv.register_forward_hook(spoil)


def take_steps(folder):
    with join_ranks(CPU) as ranks:
        results = {number: update_of(plan, ranks) for number, plan in enumerate(PLANS)}
        for trouble in (once_in_the_forward_pass, once_in_the_backward_pass):
            results[trouble.__name__] = update_of(PLANS[0], ranks, trouble)
        results["nan"] = update_of(PLANS[0], ranks, a_nan_in_the_first_step)
        torch.save(results, folder / f"{ranks.rank}.pt")
        update_of(PLANS[0], ranks, lambda engine: engine.loss.register_forward_hook(run_out))


@pytest.fixture(scope="module")
def stepped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    statuses = on_two_ranks(take_steps, folder)
    return folder, statuses, [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_two_ranks_give_the_update_of_one_process(stepped):
    *_, (first, second) = stepped
    for number, plan in enumerate(PLANS):
        assert torch.equal(first[number][0], second[number][0])
        assert relative_error(first[number][0], update_of(plan)[0]) < 1e-4


def test_when_one_rank_runs_out_of_memory_all_redo_the_step(stepped):
    expected = update_of(PLANS[0])[0]
    for results in stepped[2]:
        for trouble in (once_in_the_forward_pass, once_in_the_backward_pass):
            update, warned = results[trouble.__name__]
            assert (
                warned == "Out of memory. Redoing the step, and continuing with: fp32, 2 at a time."
            )
            assert relative_error(update, expected) < 1e-4


def test_when_one_rank_meets_a_nan_all_skip_the_step(stepped):
    expected = update_of(PLANS[0], trouble=a_nan_in_the_first_step)[0]
    for update, warned in (results["nan"] for results in stepped[2]):
        assert "the output of head.conv is not finite" in warned
        assert relative_error(update, expected) < 1e-4


def test_running_out_between_two_meetings_ends_every_rank(stepped):
    folder, statuses, _ = stepped
    assert statuses == [1, 1]
    assert "another rank stopped" in (folder / "error_0").read_text()
    assert "rank 1 failed where no retry is possible" in (folder / "error_1").read_text()


@pytest.fixture(scope="module")
def alone(job, tmp_path_factory):
    """The weights of a run in one process."""
    return saved_weights(train_only(config_of(job, tmp_path_factory.mktemp("alone"))))


def train_until_rank_1_is_signalled(folder, job, at_step, signal_number):
    def step(self, number, *args):
        if number == at_step and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal_number)
        return real_step(self, number, *args)

    real_step, Recovery.step = Recovery.step, step
    train_only(config_of(job, folder, "engine.save_every=0.000001s"))


def test_when_a_rank_is_stopped_or_dies_all_exit_and_one_process_resumes(job, tmp_path, alone):
    work = train_until_rank_1_is_signalled
    assert on_two_ranks(work, tmp_path, job, 1, signal.SIGTERM) == [143, 143]
    assert "Saved at step 2" in (tmp_path / "error_0").read_text()
    assert on_two_ranks(work, tmp_path, job, 3, signal.SIGKILL) == [1, -9]
    assert "another rank stopped" in (tmp_path / "error_0").read_text()
    run = train_only(config_of(job, tmp_path), events := Events())
    assert "Resuming at step 3" in events.notes
    assert relative_error(saved_weights(run), alone) < 1e-4


def test_two_torchrun_nodes_resume_the_run_of_one_process(job, tmp_path, alone):
    class Stop(Exception):
        pass

    def stop(step):
        if step == 3:
            raise Stop

    with pytest.raises(Stop):
        train_only(config_of(job, tmp_path, "engine.save_every=0.000001s"), Events(stop))
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = ["-m", "segtrain", "train", job, f"output={tmp_path}"]
    with ExitStack() as stack:
        nodes = []
        for node in range(2):
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            arguments = [*launch, f"--node-rank={node}", *command]
            process = subprocess.Popen(arguments, env=os.environ | LOOPBACK, **options)
            nodes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        outputs = [node.communicate(timeout=400)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert ["Resuming at step 2" in output for output in outputs] == [True, False]
    assert ["Mean Dice" in output for output in outputs] == [True, False]
    run = Run(tmp_path / "tiny")
    assert read_checkpoint(run.checkpoint).execution.micro_batch == 2
    assert relative_error(saved_weights(run), alone) < 1e-4
