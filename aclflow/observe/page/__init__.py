"""The live page. Only `server` and what it imports need the `preview` extra."""
