"""The Prometheus endpoint. It needs the `metrics` extra, and nothing loads it unless it is asked for."""
