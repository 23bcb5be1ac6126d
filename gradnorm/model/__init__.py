"""Which parameters, names and buffers a Clipper has, and which modules own them."""
