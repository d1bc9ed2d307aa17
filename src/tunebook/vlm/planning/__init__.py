"""What a job would take, worked out without weights: memory, traffic and disk, and the flags that make it fit."""
