"""Compatibility with nnU-Net v2, without depending on its code.

`segtrain import` turns a trained model into a run:
- `importing` is the entry point. It builds a plan, and a model for each fold.
- `detection` recognises model folders, and explains what cannot be imported.
- `files` parses plans.json, dataset.json, the fingerprint and the checkpoints.
- `network` translates the architecture and the weights.
- `preprocessing` translates the reader, normalisation and resampling settings.

An imported model then predicts as it did in nnU-Net:
- `blocks` has the layers in which nnU-Net's U-Nets differ from segtrain's.
- `resampling` reproduces its axis order, normalisation and spline resampling.
- Its placement of sliding windows is an option of `inference.windows`.

Other commands read these:
- `splits` reads the folds in splits_final.json.
- `summary` reads the scores in summary.json, for `segtrain compare`.
- A raw data set (imagesTr, labelsTr and dataset.json) is one of `data.discovery.layouts`.
"""
