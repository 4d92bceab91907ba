"""Running plans. Only this package touches Triton's internals, and it imports Triton late."""
