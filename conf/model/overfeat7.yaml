family: paper
name: overfeat7
pretrained: false
hidden: [4096, 4096]
