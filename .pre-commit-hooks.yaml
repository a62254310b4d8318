- id: tzopt-check
  name: tzopt check
  description: Report every mistake in optimizer configs.
  entry: tzopt check
  language: python
  # Other tools use these suffixes too. Set `files` to where your configs are.
  files: \.(config|txtpb|textproto)$
