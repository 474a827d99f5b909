schedule: alternate  # size per epoch: alternate, random, or grow (progressive resizing from the smallest to the largest)
