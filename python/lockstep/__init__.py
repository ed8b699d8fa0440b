"""Python companions of the lockstep trainer. Training needs none of them."""
