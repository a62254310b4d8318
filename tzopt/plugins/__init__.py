"""Classes that a config names, ours and other people's: finding, making and measuring them."""
