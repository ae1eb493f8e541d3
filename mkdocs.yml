site_name: ntops_quant

# The pages link to the sources, so the site is the whole checkout.
docs_dir: .
exclude_docs: |
  /build/
  /dist/
  /out/
  /site/
  /reports/logs/
  __pycache__/
  *.egg-info/

theme:
  name: material
  font: false

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - same-dir
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_toc_entry: false
            show_source: false
            separate_signature: true
            filters: ["!^_", "!^(as_tensors|for_kernel)$"]
            # tests/tooling/test_docs.py holds the operators' parameters to their signatures.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            merge_init_into_class: true

nav:
  - README.md
  - Manual:
      - docs/operators.md
      - docs/casts.md
      - docs/integrations.md
      - docs/transformers.md
      - docs/serving.md
      - docs/hardware.md
      - docs/evaluation.md
  - docs/api.md
  - Reports:
      - reports/README.md
      - reports/t1_mxfp4_grouped_gemm.md
      - reports/t2_fp8_block_gemm.md
      - reports/t3_rms_norm_gated.md
      - reports/t4_mla_rope_cache.md
      - reports/fp8_experts_and_int4.md
      - reports/more_formats.md
      - reports/casts.md
      - reports/results.md
      - reports/contest.md
      - reports/models.md
  - Development:
      - CONTRIBUTING.md
      - docs/design.md
      - docs/dialect.md
      - docs/adding.md
  - 中文:
      - README.zh-CN.md
      - reports/report.zh-CN.md
