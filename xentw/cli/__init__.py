"""The `xentw` command: one module for each subcommand, with a `main(argv) -> int`."""
