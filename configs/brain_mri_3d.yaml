# Four-channel MR of 240 x 240 x 155, seven classes, generalised Dice. The loss's sums would
# overflow in fp16, so they stay in fp32. Point data.root at a Decathlon or nnU-Net folder.
data:
  root: brain_mri
  modality: mr
model:
  type: unet3d
  features: [32, 64, 128, 256, 320]
loss:
  type: generalized_dice
  batch_dice: true
train:
  time: 4h
  patch: [128, 128, 128]
  batch_size: 2
