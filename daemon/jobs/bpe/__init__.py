"""The BPE table for C inference."""
