"""From files to the samples of a step."""
