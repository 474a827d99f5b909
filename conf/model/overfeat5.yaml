family: paper
name: overfeat5
pretrained: false
hidden: [4096, 4096]
