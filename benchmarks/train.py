"""Dice against training time: segtrain, nnU-Net and a plain MONAI loop, one after another.

All train on the same cases and are scored by the same code on the same held-out scans, with no
mirroring at test time and with every component kept.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch

import segtrain
from benchmarks.processes import run_segtrain
from benchmarks.training_peers import COMMANDS, Peers
from segtrain.events import ignore_event
from segtrain.runs.budget import Budget
from segtrain.units import format_duration

# At nnU-Net's planned batch for small scans, minutes of a CPU hold only a few dozen steps.
CPU_BATCH_SIZE = 2


def train_segtrain(config: str, overrides: list[str], run: Path) -> tuple[dict, int, float]:
    """The metrics, the steps, and the seconds that the whole command took."""
    seconds, _ = run_segtrain(
        "train", config, *overrides, f"output={run.parent}", f"name={run.name}"
    )
    metrics = json.loads((run / "validation" / "metrics.json").read_text())
    return metrics, json.loads((run / "status.json").read_text())["steps"], seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--time", nargs="+", default=["5m"], help="one or more budgets")
    parser.add_argument("--peers", nargs="*", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument(
        "--peer-spacing", type=float, metavar="MM", help="in place of what nnU-Net would plan"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = segtrain.load_config(arguments.config, [*arguments.overrides, f"output={folder}"])
        peers = Peers(config, folder, arguments.peer_spacing) if arguments.peers else None
        for number, budget in enumerate(arguments.time):
            run, overrides = folder / str(number) / "run", [f"train.time={budget}"]
            seconds = segtrain.load_config(arguments.config, overrides).train.time
            metrics, steps, whole = train_segtrain(
                arguments.config, arguments.overrides + overrides, run
            )
            dice = metrics.get("mean_dice_with_all_components", metrics["mean_dice"])
            print(f"{format_duration(seconds)}, {len(metrics['cases'])} held-out cases")
            print(
                f"  segtrain  Dice {dice:.4f}  {steps:6} steps  ({metrics['mean_dice']:.4f} with "
                f"its component filter; the whole command took {whole - seconds:.0f} s more)",
                flush=True,
            )
            for peer in arguments.peers:
                masks = run.parent / peer
                planned = peers.settings["batch_size"]
                batch = planned if torch.cuda.is_available() else CPU_BATCH_SIZE
                steps = len(peers.train(peer, Budget(unit="seconds", amount=seconds), batch, masks))
                dice = segtrain.validate(run, predictions=masks, on_event=ignore_event).mean_dice
                print(f"  {peer:8}  Dice {dice:.4f}  {steps:6} steps", flush=True)


if __name__ == "__main__":
    main()
