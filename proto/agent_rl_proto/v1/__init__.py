"""Version 1 of the protocols, and the stubs that `make proto` generates from them."""
