"""tzopt beside its peers. `docs/internals/performance.md` has the method and the figures."""
