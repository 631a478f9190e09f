# `make docs` builds the site, from links to the pages that lie as they do in the repository.
site_name: rbserver
site_description: A shared, crash-safe replay buffer for PyTorch that torch.compile traces whole
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false # So that it opens from the disk.
exclude_docs: docs/site/
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., client]
          options:
            allow_inspection: false
            docstring_style: null
            extensions: [docs/site/docstrings.py]
            filters: ["!^_"]
            heading_level: 3
            members: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: README.md
      - Installing: docs/installing.md
      - Tutorial: docs/tutorial.md
  - How to:
      - Sample: docs/sampling.md
      - Follow a known agent: docs/recipes.md
      - Compile: docs/compile.md
      - Store pixels and feed a device: docs/pixels.md
      - Store rows at their real size: docs/memory.md
      - Keep rows on the GPU: docs/resident.md
      - Train language models: docs/tasks.md
      - Collect and import data: docs/datasets.md
      - Come from another buffer: docs/migrating.md
  - Operate:
      - Run a server: docs/server.md
      - Serve other machines: docs/deployment.md
      - Use several hosts: docs/scaling.md
      - Monitor: docs/monitoring.md
      - Survive crashes: docs/durability.md
  - Reference:
      - Buffers, rows and errors: docs/api.md
      - Classes and functions: docs/reference.md
      - Configuration: docs/configuration.md
      - Performance: docs/performance.md
      - What features cost: docs/costs.md
      - Changelog: CHANGELOG.md
  - Internals:
      - Architecture: docs/architecture.md
      - File format: docs/format.md
      - Protocol: docs/protocol.md
      - Contributing: CONTRIBUTING.md
