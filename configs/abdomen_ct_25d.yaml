# A 2.5D U-Net on whole CT series of up to 1,000 slices, which validation predicts slab by slab.
# Point data.root at a Decathlon or nnU-Net folder, or add patterns:
#   data.images="{patient}/CT/image" data.labels="{patient}/CT_mask.nii.gz" data.table=cases.csv
data:
  root: abdomen_ct
  modality: ct
  window: {center: 50, width: 400}
  spacing: native
model:
  type: unet2.5d
  slices: 3
  features: [64, 128, 256, 512, 1024]
  norm: batch
loss:
  type: generalized_dice
  activation: sigmoid
train:
  time: 4h
  patch: [512, 512]
  batch_size: 4
  optimizer: adam
engine:
  memory: 16GB
