"""A checkpoint's files: writing them so that none is ever half done, and reading them checked."""
