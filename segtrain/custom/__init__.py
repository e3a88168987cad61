"""Custom networks and losses: the user's code that a config names as `file.py:factory`.

references.py  The syntax of a reference and of its options in a config.
loading.py     Decides whether custom code may run, imports it, and keeps a copy in the run.
network.py     Wraps a custom network, or one of MONAI's, for training and prediction.
dry_run.py     Runs such a network on noise, to find its patch sizes and its behaviour.
loss.py        Wraps a custom loss for the engine, and checks it in a dry run.
training.py    Matches a stored network with the config's code when resuming or fine-tuning.
"""
