"""The encoder file: a tokenizer's whole pipeline, compiled into data for a reader in C."""
