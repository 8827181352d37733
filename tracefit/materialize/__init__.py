"""Building weights: recording and replaying constructors, reading checkpoints, and freeing the originals."""
