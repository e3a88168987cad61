"""The host's work in a step. benchmarks/host.py counts the same at true size."""

from dataclasses import replace

import pytest

from segtrain.plan import Channel
from segtrain.planning.compute_budget import GPU_JOBS
from tests.host_work import busiest_steps, most_in_a_step
from tests.plans import ball, sampler_for, write_cases


@pytest.mark.parametrize("name", GPU_JOBS)
def test_even_the_busiest_step_is_few_operations_two_uploads_and_no_wait(name, tmp_path):
    job, mask = GPU_JOBS[name], ball((24, 24, 24), (12, 12, 12), 6)
    job = replace(job, patch=(job.slices or 16, 16, 16), features=(2, 4))
    cases = sampler_for(write_cases(tmp_path, [(mask + 1, mask)]))
    sampler = replace(cases, plan=job.plan)
    most = most_in_a_step(sampler, busiest_steps(sampler, 3, among=300))
    assert 50 < most["operations"] <= 100
    assert (most["uploads"], most["waits"]) == (2, 0)


@pytest.mark.parametrize("name", GPU_JOBS)
def test_robust_augmentation_adds_no_upload_and_no_wait(name, tmp_path):
    job, mask = GPU_JOBS[name], ball((24, 24, 24), (12, 12, 12), 6)
    plan = replace(job, patch=(job.slices or 16, 16, 16), features=(2, 4)).plan
    channels = (Channel(name="t1", modality="mr", scaling=None),) * plan.network.in_channels
    plan = plan.replace(
        preprocessing=plan.preprocessing.replace(channels=channels),
        recipe=plan.recipe.replace(augment="robust"),
    )
    sampler = replace(sampler_for(write_cases(tmp_path, [(mask + 1, mask)])), plan=plan)
    steps = busiest_steps(sampler, 3, among=300)
    assert any(sampler.at(step).augmentation.drawn["texture"].any() for step in steps)
    most = most_in_a_step(sampler, steps)
    assert (most["uploads"], most["waits"]) == (2, 0)
