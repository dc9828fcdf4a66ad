"""What xentw stores in fairseq's checkpoints, and how they are read and resumed."""
