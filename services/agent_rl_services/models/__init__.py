"""Loading transformers models, and running them on prefix trees."""
