"""The public transforms, the passes that rewrite a captured trace, and the pipeline that runs them under a `Plan`."""
