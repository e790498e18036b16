site_name: hasched
site_dir: build/site
strict: true
theme:
  name: mkdocs
  color_mode: auto
  # It would come from another site.
  highlightjs: false
hooks: [docs/checkout_links.py]
exclude_docs: "*.py"
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: README.md
  - Guide:
      - guide/first-job.md
      - guide/sweep.md
      - guide/pipeline.md
      - guide/pytorch.md
      - guide/mpi.md
      - guide/container.md
      - guide/notebook.md
      - guide/my-job-waits.md
      - guide/my-job-died.md
  - Users:
      - users/jobs.md
      - users/sweeps.md
      - users/schedules.md
      - users/commands.md
      - users/interactive.md
      - users/requests.md
      - users/execution.md
      - users/isolation.md
      - users/steps.md
      - users/mpi.md
      - users/containers.md
      - users/usage.md
      - users/compat.md
      - users/lsf.md
      - users/tools.md
      - users/glossary.md
  - Programs:
      - programs/python.md
      - programs/api.md
      - programs/plugins.md
  - Operators:
      - operators/deploy.md
      - operators/coming-from-slurm.md
      - operators/config.md
      - operators/scheduling.md
      - operators/workers.md
      - operators/keeper.md
      - operators/gpus.md
      - operators/pools.md
      - operators/controllers.md
      - operators/security.md
      - operators/monitoring.md
      - operators/notifications.md
      - operators/runbook.md
      - operators/upgrades.md
      - operators/storage.md
      - operators/losses.md
      - operators/simulator.md
  - Developers:
      - developers/architecture.md
      - developers/promises.md
      - developers/performance.md
      - developers/raft.md
      - CONTRIBUTING.md
  - Changelog: CHANGELOG.md
