"""Reaching a daemon: its endpoints, one connection, and failover between them."""
