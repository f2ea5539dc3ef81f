"""Feeders: the processes that hold the trainers' connections and publish batches."""
