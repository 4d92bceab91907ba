"""The commands that gather evidence about a GPU: `inspect`, `check` and `tune`."""
