"""Seeing a plan: `explain`, the dry run, and the command line."""
