"""Label encoding, standardization, and the encoding that combines them."""
