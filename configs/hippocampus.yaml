# The Medical Segmentation Decathlon's Task04, unpacked beside this file. docs/tutorial.md says
# where to get it. If it is elsewhere: segtrain train configs/hippocampus.yaml data.root=FOLDER
data: Task04_Hippocampus
train:
  time: 5m
