# bin/docs builds the manual from this. docs/code.md explains how.
site_name: episodic_trainer
site_dir: build/site
strict: true
hooks: [docs/site/hooks.py]
exclude_docs: |
  site/hooks.py
  __pycache__/
watch: [README.md, CHANGELOG.md, episodic_trainer]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The default loads fonts from another host.
  features: [content.code.copy, navigation.footer, toc.follow]
  palette:
    - media: (prefers-color-scheme)
      toggle: {icon: material/brightness-auto, name: Switch to the light theme}
    - media: '(prefers-color-scheme: light)'
      scheme: default
      toggle: {icon: material/brightness-7, name: Switch to the dark theme}
    - media: '(prefers-color-scheme: dark)'
      scheme: slate
      toggle: {icon: material/brightness-4, name: Follow the system's theme}
extra_css: [site/style.css]
extra:
  generator: false
  polyfills: [site/iframe-worker.js]

markdown_extensions:
  - pymdownx.highlight:
      extend_pygments_lang: [{name: gin, lang: python}]
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}} # GitHub's anchors.

plugins:
  - search:
      separator: '[\s\-,.:=()\[\]`/]+'
  - offline
  - mkdocstrings:
      enable_inventory: false
      handlers:
        python:
          options:
            allow_inspection: false
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            extensions: [docs/site/hooks.py]
            filters: ['!^_', '^__call__$']
            heading_level: 3
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Home: README.md
  - Tutorials:
      - tutorials/environment.md
      - tutorials/recordings.md
      - tutorials/planner.md
      - tutorials/sweep.md
  - Concepts: [training.md, functions.md, networks.md, replay.md]
  - Running:
      - learning.md
      - cloning.md
      - offline.md
      - policies.md
      - runs.md
      - recipes.md
      - checkpoints.md
      - schedules.md
      - reports.md
      - diagnose.md
      - export.md
  - Data: [data.md, lerobot.md, demonstration_files.md, tables.md, tfrecords.md]
  - Planning:
      - environments.md
      - agents.md
      - search.md
      - muzero.md
      - games.md
      - planners.md
      - sokoban.md
      - puzzles.md
      - hard_problems.md
  - Scaling: [hardware.md, sweeps.md, workers.md, service.md]
  - Reference: [glossary.md, elsewhere.md, benchmarks.md, code.md, CHANGELOG.md]
  - API: [api.md] # The hooks add a page for each of its sections.
