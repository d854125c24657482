"""Our kernels and training step, timed beside the alternatives. See docs/performance.md."""
