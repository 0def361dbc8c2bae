site_name: fxhooks
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Start: index.md
  - Trace and run:
      - How it works: how-it-works.md
      - Trace a model: tracing.md
      - Train, generate and save: running.md
  - Read and change values:
      - Find, patch and resume: values.md
      - Extract features: features.md
      - Record: recording.md
  - Transform and deploy:
      - Quantize and compare: quantizing.md
      - Other graphs and passes: graphs.md
      - Ship a backbone: shipping.md
      - Hooks at compiled speed: compiling.md
      - Hooks in C++: cpp.md
  - Inspect:
      - Check a trace: checking.md
      - Look at a model: looking.md
  - Reference:
      - API: api.md
      - Performance: performance.md
      - Changelog: changelog.md
  - Develop:
      - Contributing: contributing.md
      - Internals: internals.md
