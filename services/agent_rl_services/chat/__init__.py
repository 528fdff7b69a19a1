"""From messages to token ids, and from an agent's text to calls and answers."""
