site_name: rljax
site_description: The on-policy reinforcement-learning core for JAX
# The pages keep their places in the repository; see hooks.py.
docs_dir: docs/site/static
site_dir: build/site
hooks: [docs/site/hooks.py]
watch: [docs, rljax, README.md]
strict: true
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}

nav:
  - Home: README.md
  - Tutorial: docs/tutorial.md
  - Concepts: docs/concepts.md
  - Guides:
      - docs/own-task.md
      - docs/environments.md
      - docs/networks.md
      - docs/algorithms.md
      - docs/examples.md
      - docs/sweeps.md
      - docs/agents.md
      - docs/tokens.md
      - docs/functions.md
      - docs/devices.md
      - docs/export.md
      - docs/command-line.md
      - docs/debugging.md
  - Reference:
      - docs/api.md
      - docs/api-compat.md
      - docs/recipe.md
      - docs/training.md
      - docs/adapters.md
      - docs/formats.md
      - docs/porting.md
      - docs/benchmarks.md
      - CHANGELOG.md
      - docs/contributing.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [manual.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.arithmatex: {generic: true}
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/site/hooks.py]
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false
