"""Starts the runs that schedules call for, from a worker or from the operating system's scheduler."""
