site_name: lightmeta
theme: readthedocs
watch: [lightmeta]

nav:
  - index.md
  - From a simulator to a machine: [tutorial.md, own-env.md, controller.md, judging.md, limits.md, export.md]
  - Methods:
      - methods/default.md
      - methods/pearl.md
      - methods/metacure.md
      - methods/task-inference.md
      - methods/varibad.md
      - methods/borel.md
      - methods/rl2.md
      - methods/recurrent-sac.md
      - methods/predictive-sac.md
      - methods/dreamer.md
      - methods/tdm.md
      - methods/planners.md
      - methods/skew-fit.md
      - methods/clustering.md
      - methods/sac.md
      - methods/iqn.md
      - methods/dqn.md
      - methods/ppo.md
      - methods/images.md
  - Results: [learning.md, speed.md]
  - Reference: [usage.md, python.md, task-families.md, batched-simulators.md, logs.md, tuning.md, benchmarking.md, recipes.md, extending.md, lightning.md]
  - Project: [architecture.md, stability.md, contributing.md]
  - API reference: [reference/core.md, reference/methods.md, reference/parts.md, reference/building.md]

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
