"""The rollout service: it plays episodes and stores every turn."""
