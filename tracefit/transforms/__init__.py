"""The public transforms, the pipeline, and its passes."""
