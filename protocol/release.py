"""The name of this release. The package takes its version from here."""

RELEASE = "0.2.0"
