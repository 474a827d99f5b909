levels: null  # grid sizes of the pyramid; unset: [1,2,3,6] for the paper's networks, and up to [1,2,3] for timm's
pool: auto  # max, avg, or all (max, min and average pooling); auto: all for a transformer, else max
bins: adaptive  # bin boundaries: adaptive (the paper's general rule) or caffe
