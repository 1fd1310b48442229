# `mkdocs build` writes the manual to build/manual, and `mkdocs serve` shows it while you edit.
site_name: aclflow
site_description: Many cameras, through a detector and a tracker, to events and recordings
site_dir: build/manual
strict: true
hooks: [docs/site_hooks.py]
watch: [examples, CHANGELOG.md, CONTRIBUTING.md]
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: examples/*

theme:
  name: material
  font: false # The site fetches nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
plugins: [search]
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

nav:
  - Start:
      - index.md
      - install.md
  - Tutorials:
      - tutorial.md
      - site.md
  - How-to guides:
      - Read video:
          - cameras.md
          - files.md
          - feeds.md
      - Detect, track and count:
          - detection.md
          - models.md
          - tracking.md
          - analytics.md
          - drawing.md
      - Save and send results:
          - events.md
          - recording.md
          - streaming.md
          - outputs.md
      - Operate:
          - command.md
          - watching.md
          - service.md
      - Go faster:
          - tracing.md
          - processes.md
          - cluster.md
          - tuning.md
      - Port existing code:
          - from-opencv.md
          - from-acl.md
      - Extend:
          - extending.md
          - kernels.md
          - backends.md
  - Reference:
      - concepts.md
      - nodes.md
      - api.md
      - site-file.md
      - networks.md
      - wire.md
      - platforms.md
      - limits.md
      - guarantees.md
      - benchmarks.md
      - licences.md
      - changelog.md
  - Development:
      - contributing.md
      - architecture.md
      - testing.md
