"""The training step, the resumable loop around it, and the folder that a run writes."""
