"""The slots of the learner, and the methods that fill them."""
