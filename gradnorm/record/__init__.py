"""What watches a Clipper's finished steps: the history, passes, weights and alarms."""
