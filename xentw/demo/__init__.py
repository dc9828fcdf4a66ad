"""What `xentw demo` is made of: a generated corpus, and the steps from text to scored translations."""
