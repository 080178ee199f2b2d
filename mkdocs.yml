site_name: chankit
theme: readthedocs
nav:
  - index.md
  - tutorial.md
  - choosing.md
  - recipes.md
  - channels.md
  - tasks.md
  - asyncio.md
  - services.md
  - processes.md
  - pipelines.md
  - training.md
  - serving.md
  - devices.md
  - kernels.md
  - vector-and-reader.md
  - graphs.md
  - compiled-channels.md
  - testing.md
  - testing-threads.md
  - guarantees.md
  - performance.md
  - comparison.md
  - coming-from.md
  - architecture.md
  - reference.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
