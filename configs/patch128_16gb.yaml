# 128^3 patches on a 16 GB card: the job that runs out of memory in the backward pass. The engine
# takes the fastest execution that fits engine.memory, and the gradient is the same in each.
data:
  root: scans
model:
  type: unet3d
  features: [32, 64, 128, 256, 320, 320]
loss:
  type: dice_ce
  batch_dice: true
train:
  time: 4h
  patch: [128, 128, 128]
  batch_size: 2
engine:
  memory: 16GB
