"""What recipes that read pages share: their rows, generation without loops, scores, and the verbs."""
