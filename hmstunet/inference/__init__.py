"""Counting people in photos and video, scoring the counts, and exporting the model."""
