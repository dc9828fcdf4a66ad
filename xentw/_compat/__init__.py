"""Every private API of another library that xentw uses, each behind a name."""
