site_name: fxhooks
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Start: index.md
  - How it works: how-it-works.md
  - What is traced, and the limits: tracing.md
  - Find, patch and resume: values.md
  - Feature extraction: features.md
  - Recording: recording.md
  - Quantizing and comparing: quantizing.md
  - Graphs, passes and engines: graphs.md
  - Checking: checking.md
  - Looking: looking.md
  - C++: cpp.md
  - API: api.md
  - Performance: performance.md
  - Internals: internals.md
  - Contributing: contributing.md
