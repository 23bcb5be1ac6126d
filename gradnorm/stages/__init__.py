"""A call runs gather, measure, join, decide and apply, in that order. See gradnorm/pipeline.py."""
