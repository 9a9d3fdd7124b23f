# The settings of the site, for Zensical. `make docs` builds it.
site_name: aioflow
site_description: Batch, join and fan out data in asyncio, and lose none of it to a cancellation
copyright: >-
  An example with a bare <code>await</code> belongs inside a coroutine or a notebook. The examples on a
  page build on each other.
docs_dir: build/docs # made by docs/assemble.py
use_directory_urls: false # so that the site also opens from a folder, with no server

validation:
  invalid_links: true
  invalid_link_anchors: true

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      primary: teal
    - media: "(prefers-color-scheme: dark)"
      primary: teal
      scheme: slate
extra_css: [site.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            extensions: [docs/spell_out_options.py]
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Get started:
      - tutorial.md
      - choosing.md
      - comparison.md
      - installing.md
      - examples.md
  - Guides:
      - batcher.md
      - pipeline.md
      - long-jobs.md
      - queues.md
      - retries.md
      - production-queues.md
      - composing.md
      - barrier.md
      - staging-map.md
      - topics.md
      - broadcast.md
      - elements.md
      - cancellation.md
      - threads.md
      - testing.md
      - metrics.md
      - recipes.md
  - Across processes:
      - deployment.md
      - sqlite.md
      - redis-server.md
      - operating.md
  - Moving over:
      - from-asyncio.md
      - tensorflow.md
      - upgrading.md
  - Reference:
      - reference/batching.md
      - reference/pipelines.md
      - reference/queues.md
      - reference/keyed.md
      - reference/groups.md
      - reference/backends.md
      - reference/blocking.md
      - reference/errors.md
      - reference/statistics.md
      - reference/testing.md
  - About:
      - design.md
      - performance.md
      - redis-format.md
      - sqlite-format.md
      - code-tour.md
      - changelog.md
