- id: tzopt-check
  name: tzopt check
  description: Report every mistake in optimizer configs.
  entry: tzopt check
  language: python
  # Checking needs only protobuf, so this keeps pip from installing torch.
  additional_dependencies: [protobuf, --no-deps]
  # Other tools use these suffixes too. Set `files` to where your configs are.
  files: \.(config|txtpb|textproto)$
