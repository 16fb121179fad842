"""Servers on loopback that a test, a benchmark or a fault run starts for itself."""
