# wandb sweep docs/sweep.yaml, then wandb agent ID. Add your data.root=... to the command.
method: bayes
metric:
  name: score
  goal: maximize
parameters:
  recipe.lr:
    distribution: log_uniform_values
    min: 0.005
    max: 0.05
  spp:
    values: [small, paper]
  sampler.schedule:
    values: [alternate, random]
command:
  - sppcls
  - train
  - ${args_no_hyphens}
