"""Telemetry: what peers say about their work, and what becomes of it.

A peer's code records everything through `metrics.Metrics`. That writes the local log, files, Prometheus and
trackers, and sends reports to the run's servers. The servers keep each round's metrics (`rounds`) and each
contributor's credit (`credit`), and `status` and the dashboard read those.
"""
