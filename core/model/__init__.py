"""Changes to a model in memory: initialising, freezing, adapting and sharding."""
