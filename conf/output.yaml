output_dir: null  # the output directory; unset: a new one under outputs/
