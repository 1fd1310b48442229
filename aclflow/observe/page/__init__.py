"""The live preview page. Only `server` and the modules that it imports need the `preview` extra."""
