"""How a call of a loss runs."""
