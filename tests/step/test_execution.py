from segtrain.config import EngineConfig
from segtrain.step.execution import allowed_executions
from tests.training.builders import tiny_plan


def fallbacks(plan, can_offload=True, ranks=1, **settings):
    found = allowed_executions(plan, EngineConfig(**settings), "fp16", can_offload, ranks)
    return [
        f"{each.micro_batch}{'c' * each.checkpoint_activations}{'o' * each.offload_activations}"
        for each in found
    ]


def test_the_batch_is_split_before_anything_is_recomputed_or_offloaded():
    assert fallbacks(tiny_plan(batch_size=5)) == ["5", "3", "2", "1", "1c", "1o"]
    assert fallbacks(tiny_plan(batch_size=5), can_offload=False, ranks=2) == ["3", "2", "1", "1c"]


def test_batch_norm_is_split_last():
    assert fallbacks(tiny_plan(norm="batch")) == ["4", "4c", "4o", "2o", "1o"]


def test_what_the_config_sets_is_kept_on_every_fallback():
    assert fallbacks(tiny_plan(), micro_batch=3) == ["3", "3c", "3o"]
    assert fallbacks(tiny_plan(), micro_batch=9, checkpoint_activations=True) == ["4c", "4co"]
    off = {"checkpoint_activations": False, "offload_activations": False}
    assert fallbacks(tiny_plan(), **off) == ["4", "2", "1"]
