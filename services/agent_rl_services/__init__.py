"""The rollout service and what it runs on: chat rendering, models, engines and reward sources."""
