"""Installs the package as a user would, and uses each extra."""
