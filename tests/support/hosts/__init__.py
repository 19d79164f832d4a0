"""The real agent hosts, driven by a scripted model. `Desk` is the way in."""
