family: timm
name: vit_small_patch14_dinov2.lvd142m  # any timm model that accepts variable input sizes, also as hf-hub:OWNER/NAME
pretrained: true
weights: null
hidden: [512, 512]  # widths of the box head's fully connected layers
