family: paper
name: convnet
pretrained: false
hidden: [4096, 4096]
