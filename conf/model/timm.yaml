family: timm  # paper (the paper's networks) or timm; set by model=NAME
name: resnet18.a1_in1k  # the architecture; with model=timm, any timm model that accepts variable input sizes, also as hf-hub:OWNER/NAME
pretrained: true  # start from the timm model's pretrained weights
weights: null  # a local file of those weights, instead of the download
hidden: []  # widths of the fully connected layers; []: a linear head
summary: ${.pretrained}  # global feature: give the head the class token, or else the global average, as well as the pyramid
textures: []  # intermediate features: also each channel's mean and standard deviation at these fractions of the depth
