"""Turns a config and the data's statistics into a plan in which no setting is left as `auto`.

planner.py         `make_plan`, the entry point, which calls the other modules.
fingerprint.py     The data set's spacings, extents, class sizes and symmetries.
channels.py        Each channel's modality and intensity normalisation.
compute_budget.py  The device's speed, and the FLOPs that one step may cost.
sizing.py          The spacing, network width, patch and batch that fill such a step.
architecture.py    The network's stages for a patch and a spacing.
recipe.py          The loss, optimiser, sampling and augmentation.
memory.py          A step's memory estimate, and the execution that fits the device.
fine_tuning.py     What a source model fixes of the plan, and which of its weights are reused.
reasons.py         The record of each choice, which `segtrain plan` prints.
"""
