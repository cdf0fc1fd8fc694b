# The manual as a site. `make docs` builds it with Zensical, and fails on a broken link.
site_name: Stemloop
site_description: Turn an agent's production traces into a better, smaller open model.
theme:
  font: false # load no fonts from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections]
nav:
  - index.md
  - tutorial.md
  - Prepare: [ingest.md, curate.md, rewards.md, agents.md]
  - Train: [training.md, monitor.md, own-loop.md, trl.md]
  - Release: [evaluate.md, serve.md]
  - Scale: [gpus.md, clusters.md]
  - Background: [architecture.md, benchmarks.md]
  - Reference:
      - reference/commands.md
      - reference/options.md
      - reference/models.md
      - reference/api.md
      - reference/formats.md
      - reference/metrics.md
