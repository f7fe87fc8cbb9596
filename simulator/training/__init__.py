"""How models are trained: the warm-up, the joiner, the guard, the trainer and the offline log."""
