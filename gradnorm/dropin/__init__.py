"""The ways to run a drop-in function. paths.py chooses among them."""
