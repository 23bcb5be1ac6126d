"""A Clipper's state dicts and pickles, and how those of earlier releases open."""
