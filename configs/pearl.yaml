# PEARL on the point robot
total_steps: 500000
cpu_threads: 1
model:
  class_path: lightmeta.PEARL
  init_args:
    latent_size: 16
data:
  env: PointRobot
  num_envs: 64
