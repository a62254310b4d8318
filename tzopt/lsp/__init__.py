"""The compiler in an editor: a language server that imports no torch."""
