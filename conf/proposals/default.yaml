method: auto  # learned (region proposal network) or search (selective search); auto: learned, unless another key needs search
count: 300  # learned proposals per image, raised to three times the largest object count of a training image
density: auto  # selective search density, 0 to 3; auto: the lowest with 90% recall of the training boxes
