"""nnU-Net v2's files, network blocks and preprocessing, with none of its code."""
