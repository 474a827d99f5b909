accelerator: auto  # auto, cpu, cuda or mps
devices: null  # device count or list of indices; unset: as many as torchrun or SLURM started on this node, or else one
num_nodes: null  # node count; unset: the launcher's, or else one
precision: auto  # auto (bf16-mixed if the hardware supports it), 32-true, bf16-mixed or 16-mixed
