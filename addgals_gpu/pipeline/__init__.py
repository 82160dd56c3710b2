"""Whole jobs, from files to files. Each checks its output before it starts on the work."""
