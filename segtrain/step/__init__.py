"""One training step: its batch, its gradient and its update.

sampling.py      Where each patch is taken from.
augmentation.py  The random transforms of a patch.
batches.py       Loading patches, and assembling them into batches.
engine.py        The forward pass, the backward pass and the update.
optimizer.py     The optimisers and the fp16 loss scale.
execution.py     The options that save memory (`Execution`) or time (`StepPath`).
tuning.py        Finding the fastest `StepPath` that gives the right result.
distributed.py   Training on several ranks.
"""
