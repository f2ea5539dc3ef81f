"""The state folder: immutable objects, the catalog that describes them, and pins."""
