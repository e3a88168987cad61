"""The former place of `segtrain.nnunet.detection`."""

from segtrain.nnunet.detection import USUAL_TRAINER as USUAL_TRAINER
