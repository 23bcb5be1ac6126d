"""The drop-in functions: `eager` runs them, and `compiled` shows them to torch.compile."""
