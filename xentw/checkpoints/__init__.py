"""What xentw stores in fairseq's checkpoints, and how they are read and resumed."""

# fairseq loads the plugin, which imports this package's modules. That must not happen while one is half defined.
import fairseq  # noqa: F401
