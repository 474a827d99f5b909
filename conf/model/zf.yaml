family: paper
name: zf
pretrained: false
hidden: [4096, 4096]
