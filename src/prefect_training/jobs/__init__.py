"""Jobs, their identity and states, and the supervisor that runs each of them once on any back end."""
