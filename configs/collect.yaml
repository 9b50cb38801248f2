# For `lightmeta collect`: an agent for each task, and all that it did
steps_per_task: 30000
cpu_threads: 1
agent:
  hidden_sizes: [32, 32]
  discount: 0.9
  updates_per_step: 0.1
  final_epsilon: 0.6    # an agent that soon sits on its goal logs no long search
data:
  env: GridNavi
