# Build with `mkdocs build --strict -f .ci/mkdocs.yml`, or preview with `mkdocs serve -f .ci/mkdocs.yml`.
site_name: tensorops
site_description: An einsum engine for CUDA and the CPU
docs_dir: ../docs
site_dir: ../build/site
use_directory_urls: false  # The site can then be read from the disk, without a server.
watch: [../tensorops]

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to:
      - Programs: programs.md
      - Migrating: migrating.md
      - PyTorch, JAX and others: frameworks.md
      - PySCF: pyscf.md
      - Networks: networks.md
      - Large arrays: large.md
      - Resuming: resuming.md
      - Block-sparse tensors: blocks.md
      - Maps: map.md
      - Tuning: tuning.md
      - Streams, asyncio and threads: streams.md
      - Plots, logs and profiles: observing.md
  - Reference:
      - Functions: functions.md
      - Classes: classes.md
      - Options: options.md
      - Fill, compare, indexing, linalg: catalogue.md
      - Rules for all operations: api.md
      - Differences from numpy.einsum: einsum.md
      - Command line: command-line.md
      - Performance: performance.md
  - Internals:
      - Architecture: architecture.md
      - Extending: extending.md
      - Load tests: load.md

validation:  # `--strict` makes each warning an error.
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            allow_inspection: false  # Read the source, so that the build imports nothing of the package.
            docstring_style: numpy
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
