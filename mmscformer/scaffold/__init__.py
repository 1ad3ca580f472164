"""The ``init`` commands: they survey a user's data, plan a run, and write its config."""
