family: paper
name: alexnet
pretrained: false
hidden: [4096, 4096]
