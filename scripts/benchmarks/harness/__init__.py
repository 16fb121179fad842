"""What the suites share: fresh stores, processes, timing, tables and the chart."""
