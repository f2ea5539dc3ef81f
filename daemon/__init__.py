"""The daemon: it watches a data root, builds what lands there, and feeds trainers."""
