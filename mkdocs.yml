site_name: keras_fusednorm
site_dir: build/site
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions: [tables, pymdownx.superfences, toc]
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - index.md
  - choosing.md
  - recipes.md
  - faq.md
  - Speed: [accelerate.md, training.md, transformers.md, serving.md, performance.md]
  - Layers:
      [batch-norm.md, group-norm.md, layer-norm.md, lrn.md, packed-layers.md, gradient-normalization.md, cudnn.md]
  - Files: [checkpoints.md, old-models.md, pytorch.md, formats.md]
  - Reference: [api.md, models.md, engines.md, compatibility.md, architecture.md]
