"""Looking after the store: drop what is damaged, and remove what has expired."""
