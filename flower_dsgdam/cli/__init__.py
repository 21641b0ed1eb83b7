"""The `dsgdam` command-line interface."""
