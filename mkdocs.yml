site_name: accumax
site_description: Optax transformations for batches, example pools and embedding tables that do not fit.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - index.md
  - tutorial.md
  - Guide:
      - making-it-fit.md
      - microbatch.md
      - losses.md
      - accumulation.md
      - padding.md
      - hard-examples.md
      - optimizers.md
      - sparse-rows.md
      - flax.md
      - devices.md
  - Look up:
      - troubleshooting.md
      - recipes.md
      - coming-from.md
      - examples.md
      - api.md
      - benchmarks.md
  - architecture.md

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
