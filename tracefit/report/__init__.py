"""Telling the user what a plan does."""
