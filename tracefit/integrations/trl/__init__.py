"""Support for TRL's trainers and their chunked log-probabilities."""
