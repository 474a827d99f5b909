kind: wandb  # wandb or csv; set by logger=NAME
project: ${oc.env:WANDB_PROJECT,sppcls}  # W&B project; by default $WANDB_PROJECT, or else sppcls
entity: null  # W&B team or user; unset: your default
name: null  # name of the run; unset: W&B generates one
group: null  # W&B group of the run
tags: []  # W&B tags of the run
mode: auto  # auto: online if you are logged in and the service responds; or offline, disabled
timeout: 15  # seconds to wait for W&B's response before going offline
images: false  # upload the report's example images and their file names
