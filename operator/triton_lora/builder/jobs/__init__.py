"""The Jobs, which run the pipeline between the sources and the store."""
