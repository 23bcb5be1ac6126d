"""`gradnorm run` puts this folder on the PYTHONPATH, so that Python starts with its one module."""
