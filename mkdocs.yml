site_name: Quartet
site_dir: build/site
use_directory_urls: false # so that the built pages open from disk too
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false # fetch nothing from elsewhere
  features: [content.code.copy, navigation.footer]
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }
nav:
  - index.md
  - installing.md
  - comparing.md
  - parallel-nets:
      - Tutorial: parallel-nets/tutorial.md
      - Recipes: parallel-nets/recipes.md
      - Reference: reference/parallel-nets.md
      - Batching: parallel-nets/batching.md
      - Native programs: parallel-nets/native.md
  - lstm-ops:
      - Tutorial: lstm-ops/tutorial.md
      - Recipes: lstm-ops/recipes.md
      - Reference: reference/lstm-ops.md
      - Moving weights: lstm-ops/weights.md
  - param-store:
      - Tutorial: param-store/tutorial.md
      - Recipes: param-store/recipes.md
      - A recommender: param-store/recommender.md
      - Reference: reference/param-store.md
      - Rows in state_dict: param-store/checkpoints.md
      - Durability: param-store/durability.md
      - Scaling out: param-store/scaling-out.md
      - Formats: param-store/formats.md
      - ElasticDL: param-store/elasticdl.md
  - fastloader:
      - Tutorial: fastloader/tutorial.md
      - Recipes: fastloader/recipes.md
      - Reference: reference/fastloader.md
      - Data in memory: fastloader/in-memory.md
      - Resuming: fastloader/resuming.md
  - benchmarks.md
  - GPUs: gpu.md
  - next-token.md
  - spec-core: reference/spec-core.md
  - architecture.md
  - developing.md
