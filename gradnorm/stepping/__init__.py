"""One step of a Clipper: plan, measure, decide, commit. Start reading at step.py."""
