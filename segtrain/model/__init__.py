"""The U-Net, its losses and the model file."""
