site_name: Paceline
site_description: Distributed actor-learner reinforcement learning at an exact training intensity
exclude_docs: "*.py"

theme:
  name: material
  font: false  # or each page would load fonts from Google
  features: [content.code.copy, navigation.footer, navigation.sections]

nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - running.md
      - scripting.md
      - your-own-env.md
      - algorithms.md
      - goals.md
      - memory.md
      - multi-agent.md
      - training-intensity.md
      - results.md
      - data.md
      - offline.md
      - datasets.md
      - monitoring.md
      - tracking.md
      - recovery.md
      - deployment.md
      - learners.md
      - simulators.md
      - coming-from.md
  - Reference:
      - commands.md
      - settings.md
      - api.md
      - run-directory.md
      - metrics.md
      - limits.md
      - architecture.md
  - Measurements:
      - speed.md
      - benchmarks.md

# `mkdocs build --strict` fails on any warning.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [core, learner, driver]
          options:
            preload_modules: [paceline_core, paceline_learner]
            heading_level: 3
            members_order: source
            filters: ["!^_"]
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
