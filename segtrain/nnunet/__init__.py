"""Reading a model that nnU-Net v2 trained, with none of nnU-Net's code."""
