# 128^3 patches on a 16 GB GPU. If the whole batch does not fit in engine.memory, training saves
# memory in a way that gives the same gradient, such as splitting the batch.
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
