"""Compiling calibration sets into snapshots."""
