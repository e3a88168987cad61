"""Learning from unlabelled scans."""

import shutil
import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from segtrain import Predictor, validate
from segtrain.commands.predict import predict
from segtrain.data.phantoms import phantom
from segtrain.errors import InputError, Interrupted
from segtrain.events import ignore_event
from segtrain.geometry import Grid
from segtrain.io import write_image
from segtrain.labels import LabelMap
from segtrain.model.model_file import read_model
from segtrain.plan import SelfTrainingSpec
from segtrain.planning.memory import blank_batch
from segtrain.runs.budget import Budget
from segtrain.runs.folder import Run
from segtrain.step.batches import Batches, LabelCodes, ResidentCache, read_crops
from segtrain.training.checkpoint import read_checkpoint
from segtrain.training.self_training import SelfTraining, choose_ignored
from tests.commands import sites
from tests.commands.sites import Heard, blocks, dice, shaded, trained
from tests.plans import sampler_for, write_cases
from tests.runs.test_resuming import EVERY_STEP, needs_posix, signal_at, train_until_killed
from tests.training.builders import (
    CPU,
    config_of,
    exit_status,
    relative_error,
    saved_weights,
    start_process,
    train_only,
    write_tiny_job,
)
from tests.training.test_distributed import on_two_ranks

MIXING = SelfTrainingSpec(
    scans=1,
    rounds=(0.5,),
    scans_per_round=1,
    pool_share=0.5,
    pasted_share=0.5,
    ignored_background=1,
)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """It starts from a trained model, so that the teacher finds the classes at steps 14 and 16."""
    job = write_tiny_job(tmp_path_factory.mktemp("job"))
    train_only(config_of(job, job.parent / "source", "train.steps=100"))
    for seed in range(10, 13):
        write_image(job.parent / f"data/pool/u{seed}.nii.gz", phantom(seed, (16, 16, 12))[0])
    text = job.read_text().replace("folds: 4", "folds: 4, unlabelled: pool")
    text = text.replace("augment: strong", "augment: robust")
    job.write_text(text.replace("steps: 8", "steps: 20, init_from: source/tiny"))
    return job


@pytest.fixture(scope="module")
def unbroken(job):
    run = train_only(config_of(job, job.parent / "runs"))
    teacher = read_checkpoint(run.checkpoint).teacher
    assert (teacher["rounds"], len(teacher["scans"])) == (2, 3)
    assert read_model(run.model).plan.recipe.self_training.pool_share == 0.5
    assert not run.pseudo_labels.exists()
    return run


@needs_posix
def test_a_run_killed_four_times_ends_on_the_same_bits(job, unbroken, tmp_path):
    run = Run(tmp_path / "tiny")
    for name, count in [("update", 15), ("checkpoint.pt", 2), ("update", 3), ("history.csv", 3)]:
        process = start_process(train_until_killed, job, tmp_path, name, count)
        assert exit_status(process) == -signal.SIGKILL
        if name == "update":
            shutil.rmtree(run.pseudo_labels)
    assert read_checkpoint(run.checkpoint).state.step == 19
    assert torch.equal(saved_weights(train_only(config_of(job, tmp_path))), saved_weights(unbroken))


def test_pseudo_labels_that_are_lost_in_mid_run_are_made_again(job, unbroken, tmp_path):
    def lose(event):
        if getattr(event, "task", "") == "Training":
            shutil.rmtree(Run(tmp_path / "tiny").pseudo_labels, ignore_errors=True)

    run = train_only(config_of(job, tmp_path), lose)
    assert torch.equal(saved_weights(run), saved_weights(unbroken))


@pytest.mark.parametrize(("earlier_seconds", "rounds"), [(0, 2), (200_000, 1)])
def test_labelling_gets_a_share_of_the_leg_as_small_as_the_pools(
    job, tmp_path, monkeypatch, earlier_seconds, rounds
):
    advance, allowed = SelfTraining.advance, []

    def as_if_timed(self, *arguments):
        *states, batches = arguments
        budget = Budget(unit="seconds", amount=earlier_seconds + 20_000)
        leg = {"budget": budget, "leg_seconds": earlier_seconds}
        timed = (s.replace(seconds=earlier_seconds + 1000 * s.step, **leg) for s in states)
        advance(self, *timed, batches)

    def label(self, scans, deadline):
        allowed.append(deadline - time.perf_counter())
        return []

    monkeypatch.setattr(SelfTraining, "advance", as_if_timed)
    monkeypatch.setattr(SelfTraining, "_label", label)
    monkeypatch.setattr("segtrain.planning.recipe.MAX_POOL_SHARE", 0.1)
    train_only(config_of(job, tmp_path))
    assert len(allowed) == rounds
    assert sum(allowed) == pytest.approx(0.03 * 20_000, rel=0.1)


def pseudo_labelled(folder, mask, predicted):
    """A sampler of three cases with this mask, and a scan whose teacher gives `predicted`."""
    pairs = [(mask + n, mask) for n in range(1, 4)]
    both = sampler_for(
        write_cases(folder, pairs, (5, 5, 5)), "data.spacing=5", "train.augment=none"
    )
    spec = MIXING.replace(pool_share=1, pasted_share=0)
    plan = both.plan.replace(recipe=both.plan.recipe.replace(self_training=spec))
    sampler, scan = type(both)(both.cases, plan), both.cases[0]
    members = np.eye(mask.max() + 1, dtype=bool)[:, 1:]
    labels = LabelMap(predicted.T.astype(np.uint8), Grid(predicted.shape, np.eye(4)), members)
    teacher = SimpleNamespace(segment=lambda *_: labels)
    training = SelfTraining(SimpleNamespace(plan=plan), sampler, {"u": scan}, folder, None, None)
    (folder / "round").mkdir()
    return sampler, training._labelled("u", folder / "round", {}, teacher)


def test_a_further_piece_is_background_only_if_no_mask_has_one(tmp_path):
    """The classes are an organ, a tumour with a small metastasis, and a pair."""
    mask = np.zeros((16, 16, 16), int)
    mask[1:6, 1:6, 9:14] = 1
    mask[1:6, 1:6, 1:6], mask[8:10, 1:3, 1:3] = 2, 2
    mask[1:5, 9:13, 9:13], mask[9:12, 9:12, 9:12] = 3, 3
    predicted = mask.copy()
    predicted[14, 14, 14] = 1
    _, case = pseudo_labelled(tmp_path, mask, predicted)
    expected = mask.copy()
    expected[8:10, 1:3, 1:3] = 4  # ignored
    with case.opened() as (_, codes):
        assert np.array_equal(codes.T, expected)


def test_a_class_that_the_teacher_missed_is_not_learned_as_absent(tmp_path):
    mask = np.zeros((16, 16, 16), int)
    for number in range(1, 6):
        mask[2 * number : 2 * number + 2, 4:12, 4:12] = number
    sampler, case = pseudo_labelled(tmp_path, mask, np.where(mask == 2, 0, mask))
    batches = Batches(sampler.with_pseudo_labelled([case]), CPU)
    batch = batches.at(0, 64)
    batches.close()
    assert batch.known[batch.cases.index("u")].tolist() == [True, False, True, True, True]
    assert blank_batch(sampler.plan).known.shape == batch.known.shape


def train_on_a_rank(folder, job):
    train_only(config_of(job, folder))


def test_two_ranks_learn_what_one_process_does(job, unbroken, tmp_path):
    assert on_two_ranks(train_on_a_rank, tmp_path, job) == [0, 0]
    assert relative_error(saved_weights(Run(tmp_path / "tiny")), saved_weights(unbroken)) < 1e-3


def test_a_run_does_not_go_on_with_another_pool(job, tmp_path):
    with pytest.raises(Interrupted):
        train_only(config_of(job, tmp_path, EVERY_STEP), signal_at(1, signal.SIGINT))
    with pytest.raises(InputError, match="unlabelled scans added, removed or changed: u10"):
        train_only(config_of(job, tmp_path, "data.exclude=[u10]"))


@pytest.mark.parametrize("kind", ["model.type=unet3d", "model.type=unet2.5d"])
def test_a_pasted_box_brings_its_labels_on_the_host_and_on_the_device(tmp_path, kind):
    """The first case is dark and all of class 1. The second is bright and all of class 2."""
    pairs = [(np.full((12, 12, 12), 10 * n), np.full((12, 12, 12), n)) for n in (1, 2)]
    settings = "train.patch=12", "train.augment=none", "data.window={center: 15, width: 20}"
    both = sampler_for(write_cases(tmp_path, pairs), "model.features=4,8", kind, *settings)
    plan = both.plan.replace(recipe=both.plan.recipe.replace(self_training=MIXING, batch_size=64))
    sampler = type(both)(both.cases[:1], plan).with_pseudo_labelled(both.cases[1:])
    batches = Batches(sampler, CPU)
    batch = batches.at(0, 64)
    batches.close()
    middle = batch.images[:, :, 1:2] if plan.network.slices else batch.images
    assert torch.equal(batch.labels, 1 + (middle > 0).short())
    box = (2 / 3) ** (2 if plan.network.slices else 3)
    shares = (batch.labels == 2).float().mean((1, 2, 3, 4)).numpy().round(3)
    assert sorted(set(shares)) == pytest.approx(sorted([0, box, 1 - box, 1]), abs=1e-3)

    codes, samples = LabelCodes(sampler), sampler.at(0)
    resident = ResidentCache(sampler, codes, CPU, ignore_event).crops(samples)
    assert all(map(torch.equal, resident, read_crops(sampler, codes, samples)))


@pytest.mark.parametrize(("ratio", "background"), [(1, [0.45, 0.4]), (0.5, [0.45])])
def test_the_least_certain_background_is_ignored_in_proportion_to_foreground(ratio, background):
    probability = np.array([0.95, 0.8, 0.6, 0.45, 0.4, 0.3, 0.2, 0.0, 0.7])
    is_uncertain = (probability > 0.1) & (probability < 0.9)
    before = (probability > 0.5).astype(np.uint8)
    after = np.append(before[:-1], 0)  # The last voxel is a separate component.
    ignored = choose_ignored(probability, is_uncertain, before, after, ratio)
    assert probability[ignored].tolist() == [0.8, 0.6, *background]


def test_the_pool_teaches_what_the_masks_cannot(tmp_path):
    """In the pool, a far corner has a bright speck, which no labelled scan shows."""

    def with_speck(seed):
        seen = blocks(seed, 1)
        i, j, k = np.argwhere(blocks(seed, 2) == 2)[0]
        seen[i : i + 3, j : j + 3, k : k + 3] = 1
        return shaded(seen, seed)

    root = sites.write_site(tmp_path / "site", range(3), [1])
    for seed in range(10, 18):
        sites.save(root / "pool" / f"u{seed}.nii.gz", with_speck(seed))
    specks = {}
    for name, pool in (("alone", "false"), ("pool", "pool")):
        settings = f"name={name}", f"data.unlabelled={pool}", "data.fold=all", "train.steps=200"
        predictor = Predictor(trained(root, *settings).run, on_event=ignore_event)
        masks = {seed: predictor.predict(with_speck(seed), sites.AFFINE) for seed in range(30, 34)}
        assert min(dice(mask > 0, blocks(seed, 1) > 0) for seed, mask in masks.items()) > 0.8
        specks[name] = sum(mask[blocks(seed, 2) == 2].sum() for seed, mask in masks.items())
    assert specks["pool"] < specks["alone"] / 2


def test_partial_labels_in_2_5d_folds_each_with_their_own_pool(tmp_path):
    root = tmp_path / "site"
    for seed in range(4):
        sites.save(root / f"p{seed}" / "mr.nii.gz", shaded(blocks(seed), seed))
        sites.save(root / "pool" / f"p{seed}" / "mr.nii.gz", shaded(blocks(seed + 10), seed + 10))
        for number, name in enumerate("ab"[: 1 + bool(seed)], start=1):
            sites.save(root / f"p{seed}/masks/{name}.nii.gz", (blocks(seed) == number).astype("u1"))
    settings = [
        *("data.images={patient}/mr.nii.gz", "data.labels={patient}/masks/{class}.nii.gz"),
        *("data.unlabelled=pool/{patient}/mr.nii.gz", "data.missing_labels=unknown"),
        *("model.type=unet2.5d", "train.patch=16", "train.batch_size=8", "data.folds=2"),
    ]
    result = trained(root, *settings, "loss.activation=sigmoid", "train.steps=120", cv=True)
    assert result.mean_dice > 0.8
    for fold in Run(root.parent / "runs" / "site").folds():
        split = fold.read_plan().split
        assert sorted(split.unlabelled) == [f"{case} (unlabelled)" for case in sorted(split.train)]
        assert len(read_model(fold.model).trained_on) == 4


def test_a_draft_is_unlabelled_until_it_is_corrected(site_run, tmp_path):
    root = sites.write_site(tmp_path / "site", range(3))
    for seed in (10, 11):
        image = sites.save(root / "images" / f"new{seed}.nii.gz", shaded(blocks(seed), seed))
        predict([str(image)], run=site_run, output=root / "masks", on_event=Heard())
    sites.save(root / "masks" / "new10.nii.gz", blocks(10))
    stats = sites.measured(root, "data.unlabelled=true", "data.fold=all")
    assert (stats.split.train[-1], list(stats.pool.scans)) == ("new10", ["new11"])


@pytest.mark.parametrize("setting", ["more", "true"])
def test_a_run_is_scored_again_once_its_pool_is_gone(tmp_path, setting):
    root = sites.write_site(tmp_path / "site", range(3))
    folder = root / ("images" if setting == "true" else setting)
    scan = sites.save(folder / "new.nii.gz", shaded(blocks(10), 10))
    result = trained(root, f"data.unlabelled={setting}", "train.steps=10")
    scan.unlink()
    assert validate(result.run, on_event=ignore_event).mean_dice == result.mean_dice
    config = sites.configured(root, f"data.unlabelled={setting}")
    assert validate(result.run, config, on_event=ignore_event).mean_dice == result.mean_dice
