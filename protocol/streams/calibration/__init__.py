"""Calibration streams: tokens with teacher embeddings. A segment is an epoch."""
