"""Files: reading them, matching their layers to a model's, and writing other frameworks'."""
