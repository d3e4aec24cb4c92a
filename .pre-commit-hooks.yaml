- id: cacheoracle-gate
  name: cacheoracle gate
  description: Run the gates of cacheoracle.toml with the cacheoracle on PATH, whose environment the pin describes.
  entry: cacheoracle gate --staged
  language: system
  pass_filenames: false
  always_run: true
  stages: [pre-commit, pre-merge-commit, manual]
  minimum_pre_commit_version: "3.2.0"
